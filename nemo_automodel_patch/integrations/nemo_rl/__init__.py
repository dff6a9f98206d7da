"""The integration with NeMo-RL, with one file or folder for each kind of process.

`generator` reports what vLLM used. `rollouts` reconciles each message's media and puts their record beside them. It
only notes a misfit, because NeMo-RL swallows or retries a failed rollout. On the `driver`, the `gate` checks the
batch's `rows` and raises or masks, and `learners` prepares the batch for the workers' model. `policy_worker` hands the
record to AutoModel's `forward`. `data_plane` does the driver's part for batches that go around it. `route` predicts
which protections a job gets, and `claim` confirms or withdraws them by the `verdicts` on its rows.
"""
