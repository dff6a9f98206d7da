"""NeMo-RL, from rollout to loss, with one file or folder for each kind of process.

`generator` reports what vLLM really used. `rollouts` reconciles each message's pixels and puts their record beside
them; a misfit is only noted there, since NeMo-RL swallows or retries a failed rollout. The driver's `gate` raises or
masks once it holds the whole batch. `learners` hands the record to AutoModel's `forward`, or checks it in Megatron's
place. `route` says which of these a job gets. `checked` has the lighter form of all this, for a `Family`.
"""
