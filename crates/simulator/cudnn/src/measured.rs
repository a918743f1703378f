//! Compares the models with the files in `measurements`. The simulator's README.md gives the same shares.

use std::collections::BTreeMap;

use crate::workspace::{Convolution, Pass, Tensor};

type Row = BTreeMap<&'static str, usize>;

/// A type is given as its `cudnnDataType_t`.
pub fn rows(table: &'static str) -> impl Iterator<Item = Row> {
    let number = |field: &str| match field {
        "float32" => 0,
        "float16" => 2,
        "bfloat16" => 9,
        _ => field.parse().unwrap(),
    };
    let (names, rows) = table.split_once('\n').unwrap();
    rows.lines().map(move |row| names.split(',').zip(row.split(',').map(number)).collect())
}

/// The percentage of cases whose error is within a quarter of their scale. Each is the model, the measurement
/// and the scale.
pub fn share_within_a_quarter(cases: &[(usize, usize, usize)]) -> usize {
    let close = cases.iter().filter(|(model, measured, scale)| model.abs_diff(*measured) * 4 <= *scale);
    100 * close.count() / cases.len()
}

fn convolution(row: &Row) -> Convolution {
    let tensor = |rows, columns, side| Tensor {
        data_type: row["type"] as i32,
        dimensions: [vec![rows, columns], vec![side; row["dimensions"]]].concat(),
        strides: vec![0, row["channels_last"]],
    };
    let (kernel, side) = (row["kernel"], row["side"]);
    Convolution {
        input: tensor(row["batch"], row["inputs"], side),
        filter: tensor(row["outputs"], row["inputs"] / row["groups"], kernel),
        output: tensor(
            row["batch"],
            row["outputs"],
            (side + 2 * row["padding"] - kernel) / row["stride"] + 1,
        ),
        stride: row["stride"],
    }
}

/// The scale is the larger of the measurement and the convolution's own tensors, which are on the card with it.
fn cases(prefix: &str, model: fn(&Convolution, Pass) -> usize) -> Vec<(usize, usize, usize)> {
    let passes = [
        (Pass::Forward, "forward"),
        (Pass::InputGradient, "input_gradient"),
        (Pass::FilterGradient, "filter_gradient"),
    ];
    rows(include_str!("../../measurements/convolutions.csv"))
        .flat_map(|row| {
            let it = convolution(&row);
            let tensors = it.input.bytes() + it.filter.bytes() + it.output.bytes();
            passes.map(|(pass, column)| {
                let measured = row[format!("{prefix}{column}").as_str()];
                (model(&it, pass), measured, tensors.max(measured))
            })
        })
        .collect()
}

#[test]
fn convolutions_follow_the_kept_measurements() {
    let share = share_within_a_quarter(&cases("", Convolution::workspace));
    assert!(share >= 82, "{share}%");
}

#[test]
fn benchmarked_convolutions_follow_the_kept_measurements() {
    let largest = |it: &Convolution, pass| it.largest_workspace(pass).max(it.fft_workspace(pass));
    let share = share_within_a_quarter(&cases("largest_", largest));
    assert!(share >= 64, "{share}%");
}
