"""The bugs of the Trainers, fleet and the compiler."""

from harness.upstream.bug import Bug

BUGS = {
    "B20": Bug(
        "gradient merge clips the sum of the gradients, not their mean",
        r"first: +grad(_norm)? ",
        "averages the merged gradients before they are clipped",
        lambda layout: layout.pir,
        overcorrects=True,
        tensor="grad_norm",
    ),
    "B23": Bug(
        "under dp, a mean of means stands for the token mean",
        r"first: +(\S*loss|kl|grad) ",
        "has one card read the ranks' micro-batches one by one",
        lambda layout: layout.batch_shards > 1,
        overcorrects=True,
    ),
    "B26": Bug(
        "a pipeline counts a tied weight twice in the clipping norm",
        r"first: +grad_norm ",
        "counts a tied weight once in the clipping norm",
        lambda layout: layout.pp > 1,
    ),
    "B31": Bug(
        "PaddleFormers crashes on clipping under tp in float32",
        "no attribute '_inner_opt'.*in _wrap_distributed_optimizer",
    ),
    "B36": Bug(
        "distributed_dataloader crashes",
        r"'>=' not supported between .*'NoneType'.*dist_dataloader\.py",
        "passes DistDataLoader's arguments by keyword",
    ),
    "B39": Bug(
        "sp's hooks, registered by both a script and its Trainer, sum a gradient twice",
        r"first: +grad .*times the baseline",
        "registers sp's hooks once",
        lambda layout: layout.sp,
    ),
    "B40": Bug(
        "on one card and under plain dp, the Trainer never unscales float16's master gradients",
        r"first: +(grad|step_skipped)",
        "has the plain loss scaler unscale master gradients",
        lambda layout: layout.world_size > 1,
        tensor="loss_scale",
    ),
    "B45": Bug(
        "Paddle's fused row-parallel linear multiplies its bias's gradient by tp, under sp",
        r"first: +grad \S*\.bias ",
        "does not sum that bias's gradient over tp",
        lambda layout: layout.sp,
    ),
    "B56": Bug(
        "a pipeline decays its final norm",
        r"first: +weight \S*norm\S* ",
        "keeps weight decay off a pipeline's final norm",
        lambda layout: layout.pp > 1,
    ),
    "B60": Bug(
        "segment parallelism exchanges the wrong tensors",
        r"first: +loss |LossNan",
        "swaps the two lists that sep's all-to-all is given",
        lambda layout: layout.sep > 1,
        overcorrects=True,
    ),
    "B61": Bug(
        "fleet counts split weights once for each sep rank in the clipping norm",
        r"first: +grad_norm ",
        "sums the clipping norm over tp and pp, and not over sep",
        lambda layout: layout.tp > 1 < layout.sep * layout.cp,
    ),
    "B63": Bug(
        "the overlapped all-reduce of tp crashes under autocast at O1",
        r"GradNodePyLayer_InnerOverlapLinear.*matmul got paddle\.b?float16 and paddle\.float32",
    ),
    "B64": Bug(
        "Topology's ranks are NumPy integers, which random.seed refuses",
        r"The only supported seed types.*random\.seed\(random_seed\)",
        "makes the ranks' seeds plain integers",
    ),
    "B66": Bug(
        "PaddleFormers' auto-parallel workflow reads an argument that does not exist",
        "'ModelArguments' object has no attribute 'num_hidden_layers'",
    ),
    "B101": Bug(
        "sharding stage 3 loses the weight decay of every weight that it slices",
        r"first: +weight ",
        "decays a slice as it would decay its weight",
        lambda layout: layout.stage == 3,
    ),
    "B102": Bug(
        "fuse_sequence_parallel_allreduce crashes",
        r"GradNodePyLayer_(ReduceScatter|AllGather)Op:Get backward function failed",
    ),
    "B103": Bug(
        "sharding's fused buffers crash on frozen weights", r"param must be trainable|assert param_num == len"
    ),
    "B104": Bug(
        "enable_sp_async_reduce_scatter crashes on frozen weights",
        "SPInnerOverlapLinear's backward function should return None",
    ),
    "B112": Bug(
        "compiled sharding stage 2 crashes with master gradients",
        r"no attribute 'main_grad'.*in _finish_update",
    ),
    "B100": Bug(
        "sharding stage 2's overlapped reduce races with accumulation",
        r"first: +grad ",
        "waits for stage 2's last reduce before each forward pass",
        lambda layout: layout.stage == 2,
    ),
    "B105": Bug(
        "sharding's enable_release_grads crashes a pipeline that overlaps its reduces",
        r"_has_grad .* returned a result with an exception set",
    ),
    "B110": Bug(
        "weights that Paddle's qkv and ffn pass has fused are never decayed",
        r"first: +weight ",
        "decays a fused weight as it would decay its first part",
        lambda layout: layout.pir,
    ),
}
