split: test
ways: [2, 5]
top: [5, 1]
shots: 5
more_shots: []
draws: 100
trained: true
tasks: 1000
l2: 0.1
neighbours: []
geometry: true
similarity: null
analogies: null
baselines: true
theory: true
block_size: 10
probes: 10
figure: auto
