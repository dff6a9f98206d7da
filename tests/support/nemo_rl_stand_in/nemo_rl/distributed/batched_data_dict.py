import copy

from nemo_rl.data.multimodal_utils import PackedTensor


class BatchedDataDict(dict):
    def get_multimodal_dict(self, as_tensors=False, pixel_dtype=None):
        media = {key: value for key, value in self.items() if isinstance(value, PackedTensor)}
        if pixel_dtype and "pixel_values" in media:
            media["pixel_values"] = media["pixel_values"].to_dtype(pixel_dtype)
        types = {key: value for key, value in self.items() if key.endswith("type_ids")}
        return {key: value.as_tensor() if as_tensors else value for key, value in media.items()} | types

    def shard_by_batch_size(self, shards):
        return [self]

    def select_indices(self, rows):
        return BatchedDataDict({k: v.slice(rows) if isinstance(v, PackedTensor) else v[rows] for k, v in self.items()})

    def repeat_interleave(self, times, share_immutable_media):
        for value in (value for log in self["message_log"] for message in log for value in message.values()):
            if share_immutable_media and isinstance(value, PackedTensor):
                value.enable_deduplication()
        return BatchedDataDict({k: [copy.deepcopy(row) for row in v for _ in range(times)] for k, v in self.items()})
