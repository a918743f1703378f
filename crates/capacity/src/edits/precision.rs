//! Edits that store or compute in fewer bits.

use vramscope_libraries::{Library, lightning, transformers};
use vramscope_wire::operation::Dtype;

use super::Editor;
use super::trainer::Value;
use crate::changes::freeze::Freeze;
use crate::changes::half_precision::HalfPrecision;
use crate::changes::mixed_precision::MixedPrecision;
use crate::changes::qlora::Qlora;
use crate::model::ModuleId;

pub fn mixed(editor: &mut Editor, MixedPrecision { dtype, .. }: &MixedPrecision) -> Option<()> {
    let is_bfloat = *dtype == Dtype::BFLOAT16;
    if editor.is_under_transformers() {
        return editor.set_argument(
            if is_bfloat { transformers::names::BFLOAT16 } else { transformers::names::FLOAT16 },
            Value::On,
        );
    }
    if editor.is_under_lightning() {
        return editor.set_argument(
            lightning::names::PRECISION,
            Value::Text(if is_bfloat {
                lightning::names::BFLOAT16_AUTOCAST
            } else {
                lightning::names::FLOAT16_AUTOCAST
            }),
        );
    }
    // float16 needs a gradient scaler too, around the whole step.
    let forward = editor.forward_statements().filter(|_| is_bfloat)?;
    let torch = editor.package(forward[0], "torch")?;
    editor.put_under(&format!("with {torch}.autocast(\"cuda\", {torch}.bfloat16):"), &forward)
}

pub fn half(editor: &mut Editor, change: &HalfPrecision) -> Option<()> {
    let name = change.upcast.is_none().then(|| change.dtype.name())?;
    if editor.is_under_lightning() {
        return editor.set_argument(
            lightning::names::PRECISION,
            Value::Text(if change.dtype == Dtype::BFLOAT16 {
                lightning::names::BFLOAT16_WEIGHTS
            } else {
                lightning::names::FLOAT16_WEIGHTS
            }),
        );
    }
    let root = editor.largest_model()?;
    let Some(loader) = editor.loader(root) else {
        let (_, value) = editor.definition(root)?;
        let torch = editor.package(value, "torch")?;
        // The cast has to come before the move to the GPU.
        let made = value.calls().filter(|call| call.node.bytes().start == value.bytes().start).last()?;
        return editor.wrap(made.node, "", &format!(".to({torch}.{name})"));
    };
    let dtype = format!("{}.{name}", editor.package(loader.node, "torch")?);
    editor.set_keyword(
        loader,
        if loader.keyword("dtype").is_some() { "dtype" } else { transformers::names::DTYPE_BEFORE_4_56 },
        &dtype,
    )
}

pub fn quantise(editor: &mut Editor, root: ModuleId, library: &'static Library, bits: u8) -> Option<()> {
    editor.requires("bitsandbytes")?;
    let loader =
        editor.loader(root).filter(|call| call.keyword(transformers::names::QUANTISATION).is_none())?;
    let settings = match bits {
        8 => "load_in_8bit=True".into(),
        _ => {
            let (torch, half) = (
                editor.package(loader.node, "torch")?,
                if editor.job.has_bfloat16 { "bfloat16" } else { "float16" },
            );
            format!("load_in_4bit=True, bnb_4bit_quant_type=\"nf4\", bnb_4bit_compute_dtype={torch}.{half}")
        }
    };
    let package = editor.package(loader.node, library.packages.first()?)?;
    editor.set_keyword(
        loader,
        transformers::names::QUANTISATION,
        &format!("{package}.BitsAndBytesConfig({settings})"),
    )?;
    // Quantised weights go to the GPU as they are loaded, and may not be moved afterwards.
    editor.leave_on_host(&[loader.node.statement()?.assignment()?.0]).map(drop)
}

pub fn qlora(editor: &mut Editor, Qlora { root, adapters, library, .. }: &Qlora) -> Option<()> {
    quantise(editor, *root, library, 4)?;
    let Some(Freeze { heads }) = adapters else { return Some(()) };
    let heads = if heads.is_empty() { String::new() } else { format!(", modules_to_save={heads:?}") };
    let statement = editor.loader(*root)?.node.statement()?;
    let (model, peft) = (statement.assignment()?.0.text(), editor.package(statement, "peft")?);
    let adapters = format!("{peft}.LoraConfig(r=16, lora_alpha=32, target_modules=\"all-linear\"{heads})");
    editor.insert_after(statement, &format!("{model} = {peft}.get_peft_model({model}, {adapters})"))
}
