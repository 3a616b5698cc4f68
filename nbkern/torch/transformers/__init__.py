"""nbkern as an attention implementation of Hugging Face Transformers, which is imported only when it is asked for.

The reference is "eager". A model gets its result or an `UnsupportedError`.
"""


def register_transformers() -> None:
    """Makes `attn_implementation="nbkern"` available."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from nbkern.torch.transformers.attention import attend
    from nbkern.torch.transformers.masks import make_mask
    from nbkern.torch.transformers.own_attention import guard_tables_of_layers

    AttentionInterface.register("nbkern", attend)
    AttentionMaskInterface.register("nbkern", make_mask)
    guard_tables_of_layers()
