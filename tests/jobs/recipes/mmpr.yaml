data:
  train: {download_dir: "${oc.env:JOB_DATASET}", split_validation_size: 0}
  validation: null
env: {mmpr-tiny: {num_workers: 1}}
