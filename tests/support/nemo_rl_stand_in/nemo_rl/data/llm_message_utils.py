import torch
from nemo_rl.data.multimodal_utils import PackedTensor
from nemo_rl.distributed.batched_data_dict import BatchedDataDict


def message_log_to_flat_messages(message_log):
    flat = {}
    for key in {key for message in message_log for key in message}:
        flat[key] = values = [message[key] for message in message_log if key in message]
        if isinstance(values[0], torch.Tensor):
            flat[key] = torch.cat(values)
        elif isinstance(values[0], PackedTensor):
            flat[key] = values[0].with_rows([[part for value in values for part in value.iter_logical_segments()]])
    return flat


def batched_message_log_to_flat_message(message_log_batch, pad_value_dict=None):
    rows = [message_log_to_flat_messages(log) for log in message_log_batch]
    batch, width = BatchedDataDict(), max(len(row["token_ids"]) for row in rows)
    for key, sample in {key: value for row in rows for key, value in row.items()}.items():
        if isinstance(sample, torch.Tensor):
            values = [row.get(key, sample[:0]) for row in rows] + [sample.new_zeros(width, *sample.shape[1:])]
            batch[key] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)[:-1]
        elif isinstance(sample, PackedTensor):
            batch[key] = sample.with_rows([row[key].rows[0] if key in row else [] for row in rows])
    return batch, torch.tensor([len(row["token_ids"]) for row in rows])
