# CLEVR is a download, so a dataset of opened files takes its place.
grpo: {val_at_start: true, val_period: 2}
data:
  train: {dataset_name: opened_media.Rows, data_path: "${oc.env:JOB_DATASET}/opened.jsonl"}
  validation: {dataset_name: opened_media.Rows, data_path: "${oc.env:JOB_DATASET}/opened.jsonl"}
  default: {prompt_file: null}
env: {clevr-cogent: {num_workers: 1}}
