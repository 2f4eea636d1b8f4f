# The ablations of Tewel et al., on MSR-VTT's 1k-A list: one setting changes at a time, from the preset `paper`.
#   ZSVC_DATA=s3://bucket/data zsvc nightly jobs/nightly-ablations.yaml --output s3://bucket/ablations
# The settings are those that the paper varies; the values are zsvc's. Each sweep also plots CLIP-S by sentence number.
datasets:
  msrvtt-1k-a:
    input: ${ZSVC_DATA}/msrvtt
    settings: {split: 1k-a, segment_by: none}

presets: [paper]

sweep:
  language_weight: [0, 0.2, 0.4, 0.8, 1.6, 3.2]
  learning_rate: [0, 0.0006, 0.002, 0.006, 0.02, 0.06]  # 0 stops evolution
  keyframe_threshold: [0.7, 0.8, 0.9, 0.95, 1]  # 1 keeps every frame
  prompts:
    - [Image of]
    - [Video of]
    - [Image of, Picture of, Photo of, Video of]
    - [Image of, Image shows, Image showing, Picture of, Picture shows, Picture showing,
       Photo of, Photo shows, Photo showing, Video of, Video shows, Video showing]
  # Where the paper and its released code differ
  update: [adamw, normalised]
  pseudo_start: [start_token, random]
  combine_frames: [each, summed]

metrics: [ngram, supported, clip, siglip, perplexity]
