"""The integration with NeMo-RL, with one file or folder for each kind of process.

`generator` reports what vLLM used. `rollouts` reconciles each message's media and puts their record beside them. It
only notes a misfit, because NeMo-RL swallows or retries a failed rollout. On the `driver`, the `gate` checks the
batch's `rows` and raises or masks, and `learners` prepares the batch for the workers' model. `policy_worker` hands the
record to AutoModel's `forward`. `route` says which of these protections a job gets.
"""
