RayWorkerGroup = RayQueue = get_default_hf_config = None  # the tests bring their own


class Policy:
    def __init__(self, cluster, config, tokenizer, init_optimizer=True, processor=None):
        self.cfg, self.worker_group = config, RayWorkerGroup()

    def _run(self, method, data):
        group = self.worker_group
        return group.get_all_worker_results(
            group.run_all_workers_sharded_data(method, data=data.shard_by_batch_size(1))
        )[0]

    def get_logprobs(self, data):
        return self._run("get_logprobs", data)

    def get_reference_policy_logprobs(self, data):
        return self._run("get_reference_policy_logprobs", data)

    def get_topk_logits(self, data):
        return self._run("get_topk_logits", data)

    def train(self, data, loss_fn, eval_mode=False, gbs=None):
        return self._run("train", data)
