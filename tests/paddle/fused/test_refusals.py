"""A call that would crash on a GPU, or read memory that is not its own, fails on CPU ranks too."""

import pytest


def test_bad_calls_are_refused_by_name(launch):
    def job(rank):
        import fused_ln
        import paddle
        import paddle.incubate.nn.functional as fused
        from paddle import _C_ops
        from paddle.nn.functional.flash_attention import flash_attention, flash_attn_unpadded

        def ones(*shape, dtype="float32"):
            return paddle.ones(shape, dtype)

        def flash(mask):
            return _C_ops.flash_attn(q, q, q, None, mask, 0.0, False, False, False, "")

        def flashmask(rows):
            return _C_ops.flashmask_attention(q, q, q, rows, None, 0.0, True, False, False, "")

        def unpadded(bounds, longest, dtype="int32"):
            bounds = paddle.to_tensor(bounds, dtype)
            return flash_attn_unpadded(q[0], q[0], q[0], bounds, bounds, longest, longest, 1.0)

        def rope(table, positions=None, k=None):
            return fused.fused_rotary_position_embedding(q, k, None, table, table, positions)

        q, half = ones(2, 5, 4, 8), ones(2, 5, 4, 8, dtype="float16")
        add = _C_ops.fused_linear_param_grad_add
        for message, call in [
            ("flash_attn needs q, k and v of one dtype", lambda: flash_attention(q, half, q)),
            ("a whole number of query heads", lambda: flash_attention(q, q[:, :, :3], q[:, :, :3])),
            (r"float32\[1, 5, 4, 8\]", lambda: flash_attention(q, q[:1], q[:1])),
            ("only when there is dropout", lambda: flash_attention(q, q, q, return_softmax=True)),
            ("needs a float32 mask like q, not bool", lambda: flash(ones(2, 1, 5, 5, dtype="bool"))),
            ("needs a mask of four axes", lambda: flash(ones(5, 5))),
            (r"broadcasts to \[2, 4, 5, 5\]", lambda: flash(ones(2, 2, 5, 5))),
            ("needs int32 row indices", lambda: flashmask(ones(2, 1, 5, 1, dtype="int64"))),
            (r"keys, 1 or 2\], not \[2, 1, 5, 4\]", lambda: flashmask(ones(2, 1, 5, 4, dtype="int32"))),
            (r"not \[1, 1, 5, 1\]", lambda: flashmask(ones(1, 1, 5, 1, dtype="int32"))),
            ("needs int32 cu_seqlens", lambda: unpadded([0, 2, 5], 3, "int64")),
            ("within max_seqlen=2", lambda: unpadded([0, 2, 5], 2)),
            ("and the 5 tokens", lambda: unpadded([0, 3, 6], 3)),
            (r"needs sin and cos of shape \[5, 8\]", lambda: rope(ones(10, 8))),
            (r"not \[2, 5, 1, 8\]", lambda: rope(ones(2, 5, 1, 8))),
            ("every input in q's float32, not float16", lambda: rope(ones(5, 8, dtype="float16"))),
            ("only in their heads", lambda: rope(ones(5, 8), k=q[:, :1])),
            (r"position_ids of shape \[2, 5\]", lambda: rope(ones(5, 8), ones(1, 5, dtype="int64"))),
            ("needs 5 rows of sin and cos", lambda: rope(ones(4, 8), ones(2, 5, dtype="int64"))),
            ("expected >= 0 and < 5, but got 5", lambda: rope(ones(5, 8), paddle.full([2, 5], 5, "int64"))),
            (
                r"fused_rms_norm needs weights of shape \[8\]",
                lambda: fused_ln.fused_rms_norm(q, ones(1), 1.0),
            ),
            (r"needs a bias of shape \[3\]", lambda: fused.fused_linear(q, ones(8, 3), ones(1))),
            ("needs inputs of one dtype", lambda: fused.fused_linear(half, ones(8, 3), ones(3))),
            (
                r"needs a float16\[8, 8\] gradient",
                lambda: add(half, half, ones(8, 8), None, False, False),
            ),
        ]:
            with pytest.raises(ValueError, match=message):
                call()

    launch(job, "single")
