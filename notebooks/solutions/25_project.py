def training_days(weights, tokens, ranks, flop_rate, utilization):
    return 6 * weights * tokens / (ranks * flop_rate * utilization) / 86400


def state_bytes(weights, ranks, tensor_groups, pipeline_groups):
    mine = weights / (tensor_groups * pipeline_groups)
    copies = ranks / (tensor_groups * pipeline_groups)  # ZeRO divides only among these
    return 8 * mine + 8 * mine / copies


def plan_run(price, samples, length):
    # Enough ranks share a sample that none idles. With fewer than 4, the sum of the gradients takes too long.
    sharing = max(1024 // samples, 4)
    # Tensor parallelism sends whole activations, so past some count the ring is cheaper.
    tensor = min(sharing, 16)
    return {"tensor_groups": tensor, "sequence_groups": sharing // tensor, "zero_stage": 2}
