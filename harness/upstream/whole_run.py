"""The bugs of evaluating, saving and resuming."""

from harness.upstream.bug import Bug

BUGS = {
    "B37": Bug(
        "PaddleFormers' checkpoint hangs under dp with tp, pp or sharding",
        r"different order.*all_gather\S+ on [^\n]*flex_checkpoint/[^\n]*paddleformers/trainer/trainer\.py",
    ),
    "B38": Bug("PaddleFormers cannot evaluate LoRA without paddlefleet", "name 'GPTModel' is not defined"),
    "B51": Bug(
        "AutoTrainer.save_model writes no weights once the model is compiled",
        r"first: +saved \S+ of .* is in none of the files",
        "has AutoTrainer.save_model write the compiled program's weights",
        lambda layout: layout.pir,
    ),
    "B52": Bug(
        "evaluation counts the rows that pad its last batch",
        r"first: +evaluated ",
        "leaves the rows that fill no global batch out of evaluation",
        lambda layout: layout.batch_shards * layout.pp > 1,
    ),
    "B54": Bug(
        "one card reads only the first file of a unified checkpoint's optimiser state",
        r"under single failed.*Optimizer set error, \S+ should in state dict",
    ),
    "B55": Bug(
        "AutoTrainer cannot resume",
        r"The value of state_dict should be a paddle.Tensor.*in check_resumable_locally",
        "flattens the state that dist.load_state_dict is given",
    ),
    "B106": Bug(
        "evaluation keeps one rank's share of a stream that has a length",
        r"first: +evaluated ",
        "has evaluation count the stream's rows, and not one rank's",
        lambda layout: layout.batch_shards > 1,
    ),
    "B111": Bug(
        "AutoTrainer cannot resume the plain Trainer's checkpoint",
        r"KeyError: LocalTensorIndex.*ckpt_converter\.py",
        "gives each piece of the converted checkpoint its shape",
    ),
    "B120": Bug(
        "ordered_save_group_size crashes on a checkpoint",
        r"_ordered_save\(\) takes 3 positional",
        "writes the signal file after an ordered save",
    ),
    "B121": Bug(
        "the checkpoint converter crashes on sharding in float32, and on stage 3",
        r"in load_state_dict_and_rename\s+(assert len\(old_names\)|if v\.numel\(\))",
        "reads stage 3's weights as tensors; stage 1 and 2 still need master weights",
    ),
    "B126": Bug(
        "predict crashes on a stream",
        r"('__len__' should not be called|has no attribute 'world_size').*in get_test_dataloader",
    ),
}
