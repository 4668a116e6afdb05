"""DeepSeek-V3 and V3.2."""

import jax

from jaxops._models.deepseek import Compression, Config, Indexer, Layer, Selection
from jaxops._models.experts import Routing
from jaxops._models.hugging_face import rope_config
from jaxops._models.hugging_face.families.experts import count_experts, read_experts
from jaxops._models.hugging_face.families.llama import read_mlp
from jaxops._models.hugging_face.families.recipe import Recipe
from jaxops._models.hugging_face.settings import Settings, as_rotated_size, invalid
from jaxops._models.hugging_face.tensors import Reader


def read(settings: Settings) -> Recipe:
    # transformers does not read the last three, but the code that comes with the models does.
    settings.require(hidden_act="silu", scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    fields = settings.common()
    width, heads = fields["width"], fields["heads"]
    is_indexed = settings.family == "deepseek_v32"
    latent_dim = settings.size("kv_lora_rank")
    rope_dim = as_rotated_size("qk_rope_head_dim", settings.size("qk_rope_head_dim"))
    key_dim = settings.size("qk_nope_head_dim", least=0)
    value_dim = settings.size("v_head_dim")
    query_rank = settings.size_or_none("q_lora_rank")
    biased = settings.flag("attention_bias")
    has_experts = _layers_with_experts(settings)
    routing = _read_routing(settings) if any(has_experts) else None
    expert_hidden = settings.size("moe_intermediate_size") if routing else 0
    shared_hidden = expert_hidden * (settings.size_or_none("n_shared_experts", least=0) or 0)
    rope, max_positions, logit_gain = rope_config.read(settings, rope_dim)
    config = Config(
        **fields,
        kv_heads=1,
        head_dim=latent_dim + rope_dim,
        latent_dim=latent_dim,
        rope=rope,
        max_positions=max_positions,
        attention_scale=logit_gain * (key_dim + rope_dim) ** -0.5,
        interleaved=is_indexed or _is_on(settings, "rope_interleave"),
        routing=routing,
        selection=_read_selection(settings, rope_dim) if is_indexed else None,
    )

    def read_layer(reader: Reader, index: int) -> Layer:
        attention, mlp = reader.under("self_attn"), reader.under("mlp")

        def compression(module: str, rows: int, norm: str, rank: int) -> Compression:
            bias = attention.bias(module, rows) if biased else None
            return Compression(attention.weight(module, rows, width), bias, attention.weight(norm, rank))

        query_compression = indexer = experts = None
        if query_rank:
            query_compression = compression("q_a_proj", query_rank, "q_a_layernorm", query_rank)
        if query_rank and config.selection:
            indexer = _read_indexer(attention.under("indexer"), config.selection, width, query_rank)
        hidden = config.hidden
        if routing and has_experts[index]:
            experts = read_experts(mlp, routing.experts, width, expert_hidden, biased=True)
            mlp, hidden = mlp.under("shared_experts"), shared_hidden
            if not hidden and not mlp.misfit("up_proj.weight", 0, width):
                mlp.skip()  # With no shared expert, transformers stores empty tensors.

        query_shape = (heads * (key_dim + rope_dim), query_rank or width)
        up = attention.read("kv_b_proj.weight", heads * (key_dim + value_dim), latent_dim)
        up = up.reshape(heads, -1, latent_dim)
        return Layer(
            attention_norm=reader.weight("input_layernorm", width),
            query_compression=query_compression,
            query=attention.weight("q_b_proj" if query_rank else "q_proj", *query_shape),
            compression=compression("kv_a_proj_with_mqa", config.head_dim, "kv_a_layernorm", latent_dim),
            key_up=jax.device_put(up[:, :key_dim]),
            value_up=jax.device_put(up[:, key_dim:]),
            out=attention.weight("o_proj", width, heads * value_dim),
            out_bias=attention.bias("o_proj", width) if biased else None,
            indexer=indexer,
            mlp_norm=reader.weight("post_attention_layernorm", width),
            mlp=read_mlp(mlp, width, hidden) if hidden else None,
            experts=experts,
        )

    # The layers for multi-token prediction follow the others, and only they have this projection.
    return Recipe(config, read_layer, mark_of_spare_layers="eh_proj.weight")


def _is_on(settings: Settings, name: str) -> bool:
    """These flags are on by default, and transformers takes null for off."""
    return settings.flag(name) and not settings.is_null(name)


def _layers_with_experts(settings: Settings) -> list[bool]:
    kinds = settings.kinds("mlp_layer_types", ("dense", "sparse"))
    if kinds and settings.family == "deepseek_v32":
        return [kind == "sparse" for kind in kinds]
    first = settings.size("first_k_dense_replace", least=0)
    return [layer >= first for layer in range(settings.layers)]


def _read_routing(settings: Settings) -> Routing:
    experts = count_experts(settings, "n_routed_experts")
    groups = settings.size_or_none("n_group") or 1
    groups_per_token = settings.size("topk_group", most=groups) if groups > 1 else 1
    if experts % groups or (groups_per_token < groups and experts < 2 * groups):
        raise invalid("n_group", groups, f"equal groups of at least 2 of the {experts} experts")
    return Routing(
        experts=experts,
        per_token=settings.size("num_experts_per_tok", most=experts // groups * groups_per_token),
        groups=groups,
        groups_per_token=groups_per_token,
        normalised=_is_on(settings, "norm_topk_prob"),
        scale=settings.number("routed_scaling_factor"),
    )


def _read_selection(settings: Settings, rope_dim: int) -> Selection:
    settings.kinds("layer_types", ("indexed_attention", "deepseek_sparse_attention"))
    if settings.is_null("q_lora_rank"):
        raise invalid("q_lora_rank", None, "a size, since the indexer reads the compressed query")
    return Selection(
        heads=settings.size("index_n_heads"),
        head_dim=settings.size("index_head_dim", least=rope_dim),
        top_k=settings.size("index_topk"),
    )


def _read_indexer(reader: Reader, selection: Selection, width: int, query_rank: int) -> Indexer:
    return Indexer(
        query=reader.weight("wq_b", selection.heads * selection.head_dim, query_rank),
        key=reader.weight("wk", selection.head_dim, width),
        key_gain=reader.weight("k_norm", selection.head_dim),
        key_bias=reader.bias("k_norm", selection.head_dim),
        head_weights=reader.in_float32().weight("weights_proj", selection.heads, width),
    )
