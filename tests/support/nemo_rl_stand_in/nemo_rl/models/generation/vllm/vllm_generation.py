class VllmGeneration:
    def prepare_for_generation(self):
        return True

    def prepare_refit_info(self, state_dict_info):
        pass
