_target_: images
path: ???
size: ${by_device:${device},32,64}
folders: auto
labelled: null
held_out: 0.2
unseen: 0.2
case: auto
