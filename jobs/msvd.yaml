# MSVD's test split, 670 clips. INPUT holds the videos and the caption files; see docs/datasets.md.
#   zsvc caption data/msvd runs/msvd --config jobs/msvd.yaml
split: test  # or train, val
segment_by: none  # the references describe a whole clip
