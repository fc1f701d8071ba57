_target_: wiki3029
path: ${oc.env:CURLRUN_WIKI,null}
encoding: null
blocks: 20
