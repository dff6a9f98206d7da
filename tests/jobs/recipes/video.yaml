policy:
  generation:
    vllm_cfg: {video: {num_frames: 4}}
    vllm_kwargs:
      allowed_local_media_path: ${oc.env:JOB_DATASET}
      limit_mm_per_prompt: {video: {num_frames: 4}}
# vLLM goes by the toy's config, which has the same target but keeps a video's aspect ratio.
data: {default: {video_target_num_patches: 64, video_maintain_aspect_ratio: false}}
