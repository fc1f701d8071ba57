# @package _global_
defaults: [imdb, _self_]

name: imdb_best
encoder: {hidden: 256, dropout: 0.2}
objective: {temperature: 0.1}
train: {steps: 12000}
