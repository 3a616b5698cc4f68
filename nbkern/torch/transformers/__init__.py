"""nbkern as an attention implementation of Hugging Face Transformers, which is imported only when it is asked for.

The reference is "eager". A model gets its result or an `UnsupportedError`.
"""


def register_transformers() -> None:
    """Registers nbkern with Hugging Face Transformers. See `docs/transformers.md`.

    "nbkern" becomes an `attn_implementation` and an `experts_implementation`, and "paged|nbkern" an
    `attn_implementation`. So that models with attention of their own can be refused, it wraps
    `PreTrainedModel.get_correct_attn_implementation`, which changes nothing for other names.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    from nbkern.torch.transformers.attention import attend
    from nbkern.torch.transformers.experts import through_experts
    from nbkern.torch.transformers.masks import make_mask
    from nbkern.torch.transformers.own_attention import guard_tables_of_layers
    from nbkern.torch.transformers.paged import attend_to_pages

    AttentionInterface.register("nbkern", attend)
    AttentionMaskInterface.register("nbkern", make_mask)
    AttentionInterface.register("paged|nbkern", attend_to_pages)
    ExpertsInterface.register("nbkern", through_experts)
    guard_tables_of_layers()
