class VllmGeneration:
    def prepare_for_generation(self):
        return True

    def prepare_refit_info(self, state_dict_info):
        pass

    def generate(self, data, greedy=False):
        group = self.worker_group
        return group.get_all_worker_results(group.run_all_workers_sharded_data("generate", data=[data]))[0]

    async def generate_async(self, data, greedy=False):
        async for result in self.worker_group.run_single_worker_single_data("generate_async", 0, data=data):
            yield await result
