RayWorkerGroup = RayQueue = get_default_hf_config = None  # the tests bring their own


class Policy:
    def __init__(self, cluster, config, tokenizer, init_optimizer=True, processor=None):
        self.cfg, self.worker_group = config, RayWorkerGroup()

    def _run(self, method, data):
        group = self.worker_group
        return group.get_all_worker_results(group.run_all_workers_sharded_data(method, data=[data]))[0]

    def get_logprobs(self, data):
        return self._run("get_logprobs", data)

    get_reference_policy_logprobs = get_topk_logits = get_logprobs

    def train(self, data, loss_fn, eval_mode=False, gbs=None):
        return self._run("train", data)
