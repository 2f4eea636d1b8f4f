# MSR-VTT's test split, 2,990 clips. INPUT holds the videos and test_videodatainfo.json; see docs/datasets.md.
#   zsvc caption data/msrvtt runs/msrvtt --config jobs/msrvtt.yaml
split: test  # or train, val, 1k-a
segment_by: none  # the references describe a whole clip
