//! The parts of edits that depend only on the source. tests/fit/test_fit_fix.py runs whole edited jobs.

use vramscope_libraries::transformers;

use super::setting::Scale;
use super::split::Passes;
use super::*;
use crate::testing::Network;

const SCRIPT: &str = "train.py";

/// The script, each file of settings and the command, after an edit.
fn edited(
    script: &str,
    settings: &[(&str, &str)],
    command: &str,
    edit: impl for<'e> Fn(&mut Editor<'e, '_>) -> Option<()>,
) -> Option<Vec<String>> {
    let (job, steps) = Network::default().build();
    let job = Job { trainer: Some(&transformers::LIBRARY), ..job };
    let mut project =
        Project::of([(SCRIPT, script)].into_iter(), command.split(' ').map(str::to_owned).collect());
    settings.iter().for_each(|(name, text)| project.add_settings(name, text));
    let mut editor = Editor {
        job: &job,
        steps: &steps,
        project: &project,
        changes: Vec::new(),
        command: project.command.clone(),
    };
    edit(&mut editor)?;
    let after = project.changed(&editor.changes, editor.command)?;
    let texts =
        after.modules().chain(after.settings().map(|(.., source)| source)).map(|it| it.text().to_owned());
    Some(texts.chain([after.command.join(" ")]).collect())
}

fn quarter(editor: &mut Editor) -> Option<()> {
    editor.scale_argument("per_device_train_batch_size", 12, Scale::Down(4))?;
    editor.scale_argument("gradient_accumulation_steps", 1, Scale::Up(4))
}

/// Splits the statements from line 2, or from the one marked `# first`, to the backward pass.
fn split(script: &str) -> Option<String> {
    let line = script.lines().position(|line| line.ends_with("# first")).map_or(2, |index| index as u32 + 1);
    let texts = edited(script, &[], "python", |editor| {
        let (backward, first) = (editor.calls("backward")[0], editor.project.statement(SCRIPT, line)?);
        let is_of_passes = |it: &Node| !it.precedes(first) && !backward.node.precedes(*it);
        let statements = first.siblings().into_iter().filter(is_of_passes).collect();
        split::edit(editor, split::Split::of(Passes { statements, backward })?, 4)
    });
    Some(texts?.remove(0))
}

#[test]
fn a_value_is_changed_where_the_user_sets_it() {
    let call = |value: &str| format!("TrainingArguments(per_device_train_batch_size={value})\n");
    let after = |value: &str| {
        format!("TrainingArguments(per_device_train_batch_size={value}, gradient_accumulation_steps=4)\n")
    };
    let script = |before: &str, value: &str, command: &str| {
        edited(&(before.to_owned() + &call(value)), &[], command, quarter).unwrap()
    };
    assert_eq!(script("", "12", "python")[0], after("3"));
    assert_eq!(script("SIZE = 12\n", "SIZE", "python")[0], "SIZE = 3\n".to_owned() + &after("SIZE"));
    let flag = "p.add_argument('-b', '--batch-size', default=12)\n";
    assert_eq!(script(flag, "a.batch_size", "python")[0], flag.replace("12", "3") + &after("a.batch_size"));
    for given in ["-b 12", "--batch-size=12", "data.batch_size=12"] {
        assert_eq!(
            script(flag, "a.batch_size", given),
            [flag.to_owned() + &after("a.batch_size"), given.replace("12", "3")]
        );
    }
    let yaml = edited(
        &call("c['size']"),
        &[("c.yaml", "# size: 12\r\ndata:\r\n  size: 12  # rows\r\n")],
        "python",
        quarter,
    );
    assert_eq!(yaml.unwrap()[1], "# size: 12\r\ndata:\r\n  size: 3  # rows\r\n");
}

#[test]
fn a_value_that_decides_something_else_is_left_alone() {
    let script =
        "SIZE = 12\nTrainingArguments(per_device_train_batch_size=SIZE, learning_rate=SIZE * 1e-5)\n";
    let after = edited(script, &[], "python", quarter).unwrap().remove(0);
    assert!(
        after.starts_with(
            "SIZE = 12\nTrainingArguments(per_device_train_batch_size=max(1, SIZE // 4), gradient"
        ),
        "{after}"
    );
}

#[test]
fn parsed_arguments_are_added_beside_the_others() {
    let script = "parser = HfArgumentParser(TrainingArguments)\n";
    let command = edited(script, &[], "run.py --per_device_train_batch_size 12", quarter).unwrap().remove(1);
    assert_eq!(command, "run.py --per_device_train_batch_size 3 --gradient_accumulation_steps 4");
    let file = |name, text| edited(script, &[(name, text)], "run.py", quarter).unwrap().remove(1);
    assert_eq!(
        file("a.yaml", "per_device_train_batch_size: 12\n"),
        "gradient_accumulation_steps: 4\nper_device_train_batch_size: 3\n"
    );
    assert_eq!(
        file("a.json", "{\n  \"per_device_train_batch_size\": 12\n}"),
        "{\n  \"gradient_accumulation_steps\": 4,\n  \"per_device_train_batch_size\": 3\n}"
    );
    assert_eq!(
        file("a.sh", "python run.py --per_device_train_batch_size=12\n"),
        "python run.py --gradient_accumulation_steps=4 --per_device_train_batch_size=3\n"
    );
}

#[test]
fn what_must_happen_once_stays_out_of_the_parts() {
    let script = "for step, (x, y) in enumerate(loader):
    out = model(x, step)
    loss = criterion(out, y.to(device))
    total += loss.item()
    optimizer.zero_grad()
    loss.backward()
    hits += (out.argmax(1) == y).sum()
import torch
";
    let expected = "for step, (x, y) in enumerate(loader):
    optimizer.zero_grad()
    loss_parts = []
    out_parts = []
    for x_part, y_part in zip(x.chunk(4), y.chunk(4)):
        share = len(x_part) / len(x)
        out = model(x_part, step)
        loss = criterion(out, y_part.to(device))
        (loss * share).backward()
        loss_parts.append(loss.detach() * share)
        out_parts.append(out.detach())
    out = torch.cat(out_parts)
    loss = sum(loss_parts)
    total += loss.item()
    hits += (out.argmax(1) == y).sum()
import torch
";
    assert_eq!(split(script).unwrap(), expected);
}

#[test]
fn a_batch_that_is_assigned_again_or_measured_is_split_too() {
    let script = "for x, y in loader:
    rows = len(x)
    loss, outputs = 0, None
    x, y = x.cuda(), y.cuda()
    scores = []
    for head in heads:
        scores.append(head(x))
    loss += sum(error(score, y) for score in scores) / rows
    loss.backward()
    seen.update(y)
import torch
";
    let expected = "for x, y in loader:
    y_parts = []
    for x_part, y_part in zip(x.chunk(4), y.chunk(4)):
        share = len(x_part) / len(x)
        rows = len(x_part)
        loss, outputs = 0, None
        x_part, y_part = x_part.cuda(), y_part.cuda()
        scores = []
        for head in heads:
            scores.append(head(x_part))
        loss += sum(error(score, y_part) for score in scores) / rows
        (loss * share).backward()
        y_parts.append(y_part.detach())
    y = torch.cat(y_parts)
    seen.update(y)
import torch
";
    assert_eq!(split(script).unwrap(), expected);
    let after = split(
        "for x in loader:\n    rows = x.size(0)\n    loss = model(x) / rows  # first\n    loss.backward()\n",
    );
    assert!(after.unwrap().contains("rows_part = len(x_part)\n        loss = model(x_part) / rows_part"));
}

#[test]
fn a_sum_that_the_loss_divides_by_a_count_is_not_weighted() {
    let with = |divisor: &str| {
        let passes = format!("    total = model(x)\n    loss = total / {divisor}\n    loss.backward()\n");
        split(&format!("for x in loader:\n{passes}    print(total)\n")).unwrap()
    };
    assert!(with("len(x)").contains("total_parts.append(total.detach())\n"));
    assert!(with("STEPS").contains("total_parts.append(total.detach() * share)\n"));
}

#[test]
fn a_loop_whose_parts_would_affect_each_other_is_not_split() {
    let with = |forward: &str| split(&format!("for x in loader:\n{forward}\n    loss.backward()\n"));
    assert!(with("    loss = model(x)").is_some());
    assert_eq!(with("    logits = model(x)\n    logits[..., 4:] = 0\n    loss = f(logits)"), None);
    assert_eq!(with("    loss, state = model(x, state)"), None);
    let reset = "    if is_first:\n        state = zeros()\n";
    assert_eq!(with(&format!("{reset}    loss, state = model(x, state)")), None);
    assert!(with(&format!("{reset}    else:\n        state = ones()\n    loss = model(x, state)")).is_some());
    assert_eq!(with("    target = teacher(x)\n    set_temperature(1)\n    loss = model(x, target)"), None);
    assert!(with("    loss = model(x)\n    prefetch()").is_some());
    assert_eq!(with("    with amp():\n        loss = model(x)\n        log.append(loss)"), None);
}

#[test]
fn hand_written_attention_is_replaced_only_if_its_matrix_has_no_other_use() {
    let script = |result: &str| {
        format!(
            "import torch\ndef forward(self, q, k, v):\n    att = (q @ k.transpose(-2, -1)) / d**0.5\n    \
             att = att.masked_fill(self.bias == 0, float('-inf'))\n    att = self.dropout(F.softmax(att, dim=-1))\n    \
             y = att @ v\n    return {result}\n"
        )
    };
    let replaced = |result| {
        edited(&script(result), &[], "python", |editor| {
            attention::by_hand(editor, editor.project.statement(SCRIPT, 3)?)
        })
    };
    let call = "torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout.p if self.training else 0.0, \
                attn_mask=~(self.bias == 0), scale=1 / (d**0.5))";
    assert_eq!(
        replaced("y").unwrap()[0],
        format!("import torch\ndef forward(self, q, k, v):\n    y = {call}\n    return y\n")
    );
    assert_eq!(replaced("y, att"), None);
}
