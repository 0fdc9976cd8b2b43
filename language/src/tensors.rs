//! Brings the tensors of a model or of an adapter under the names that the decoder reads.

use hetr_train::internal::WeightsExt;
use hetr_train::nn::Weights;

use super::description::Description;

pub const HEAD_WEIGHT: &str = "lm_head.weight";
/// What names start with in the files of Transformers and PEFT, from the outside in.
const PREFIXES: [&str; 5] =
    ["base_model.model.", "model.", "language_model.", "model.", "transformer."];
/// Other names for the parts of a mixture.
const MIXTURES: [[&str; 2]; 7] = [
    ["block_sparse_moe", "mlp"],
    ["router.layer", "gate"],
    ["input_linear", "experts.gate_up_proj"],
    ["output_linear", "experts.down_proj"],
    ["w1", "gate_proj"],
    ["w2", "down_proj"],
    ["w3", "up_proj"],
];

/// Whether files hold this tensor although it is no weight of the decoder, or that of a tied table.
pub fn is_spare(name: &str) -> bool {
    let ends = ["attn.bias", "attn.masked_bias", "rotary_emb.inv_freq", HEAD_WEIGHT];
    ends.iter().any(|end| format!(".{name}").ends_with(&format!(".{end}")))
        || ["vision_tower.", "multi_modal_projector."].iter().any(|start| name.starts_with(start))
}

/// Afterwards each projection is a tensor of its own, and each one of all experts together.
pub fn arrange(weights: Weights, model: &Description) -> Result<Weights, String> {
    let mut weights = PREFIXES.into_iter().fold(weights, Weights::without_prefix);
    MIXTURES.into_iter().try_for_each(|[from, to]| weights.rename(from, to))?;
    let (names, keys) = (&model.family.names, model.heads * model.head_dim);
    for layer in 0..model.layers.len() {
        let [attention, mlp, experts] = [names.attention, "mlp", "mlp.experts"]
            .map(|scope| format!("{}.{layer}.{scope}", names.layers));
        let axis = usize::from(!model.outputs_first);
        let qkv = [("q_proj", model.group * keys), ("k_proj", keys), ("v_proj", keys)];
        unfuse(&mut weights, [&attention, names.qkv], axis, &qkv)?;
        let gate_up = |hidden| [("gate_proj", hidden), ("up_proj", hidden)];
        unfuse(&mut weights, [&mlp, "gate_up_proj"], axis, &gate_up(model.hidden))?;

        let Some(mixture) = model.experts else { continue };
        for name in ["gate_up_proj", "gate_proj", "up_proj", "down_proj"] {
            let whole = format!("{experts}.{name}.weight");
            weights.alias(&format!("{experts}.{name}"), std::slice::from_ref(&whole))?;
            weights.stack(
                &whole,
                (0..mixture.count).map(|at| format!("{experts}.{at}.{name}.weight")),
            )?;
        }
        unfuse(&mut weights, [&experts, "gate_up_proj"], 1, &gate_up(mixture.hidden))?;
    }
    Ok(weights)
}

/// Takes apart a layer whose outputs, along this `axis` of its weight, are those of several.
fn unfuse(
    weights: &mut Weights,
    [scope, fused]: [&str; 2],
    axis: usize,
    parts: &[(&str, usize)],
) -> Result<(), String> {
    let named = |tensor| {
        Vec::from_iter(parts.iter().map(|(name, len)| (format!("{scope}.{name}.{tensor}"), *len)))
    };
    for (tensor, axis) in [("weight", axis), ("bias", 0), ("lora_B.weight", 0)] {
        weights.split(&format!("{scope}.{fused}.{tensor}"), axis, &named(tensor))?;
    }
    let (shared, _): (Vec<_>, Vec<_>) = named("lora_A.weight").into_iter().unzip();
    weights.alias(&format!("{scope}.{fused}.lora_A.weight"), &shared)
}
