//! The cards that can be asked about.

use std::fmt;

use vramscope_report::{Bytes, GIB, KIB, MIB};
use vramscope_sim_machine::Chip;

#[derive(Clone, Copy)]
pub struct Card {
    /// As `--gpu` takes it.
    pub model: &'static str,
    pub chip: Chip,
    /// What programs can use: nvidia-smi's total, less what the driver reserves.
    pub usable_bytes: u64,
    /// A context with the kernels of a training job loaded.
    pub context_bytes: u64,
    /// Whether the two figures were read from such a card.
    pub is_measured: bool,
}

/// The model, its name, compute capability, multiprocessors, and in MiB its L2 cache and usable memory.
type Model = (&'static str, &'static str, (i32, i32), i32, i32, u64);

#[rustfmt::skip]
const MODELS: &[Model] = &[
    ("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 50, 81_079),
    ("h200", "NVIDIA H200", (9, 0), 132, 60, 143_155),
    ("h100-pcie", "NVIDIA H100 PCIe", (9, 0), 114, 50, 81_000),
    ("h100-nvl", "NVIDIA H100 NVL", (9, 0), 132, 60, 95_200),
    ("b200", "NVIDIA B200", (10, 0), 148, 126, 182_600),
    ("b300", "NVIDIA B300 SXM6 AC", (10, 3), 148, 126, 274_000),
    ("gh200", "NVIDIA GH200 480GB", (9, 0), 132, 60, 96_700),
    ("h20", "NVIDIA H20", (9, 0), 78, 60, 97_200),
    ("a100-40gb", "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40, 40_300),
    ("a100-80gb", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 40, 81_000),
    ("l40s", "NVIDIA L40S", (8, 9), 142, 96, 45_400),
    ("l40", "NVIDIA L40", (8, 9), 142, 96, 45_300),
    ("l4", "NVIDIA L4", (8, 9), 58, 48, 22_400),
    ("a40", "NVIDIA A40", (8, 6), 84, 6, 45_400),
    ("a30", "NVIDIA A30", (8, 0), 56, 24, 24_000),
    ("a10", "NVIDIA A10", (8, 6), 72, 6, 22_500),
    ("a10g", "NVIDIA A10G", (8, 6), 80, 6, 22_500),
    ("t4", "Tesla T4", (7, 5), 40, 4, 14_900),
    ("v100-16gb", "Tesla V100-SXM2-16GB", (7, 0), 80, 6, 16_100),
    ("v100-32gb", "Tesla V100-SXM2-32GB", (7, 0), 80, 6, 32_400),
    ("p100", "Tesla P100-PCIE-16GB", (6, 0), 56, 4, 16_200),
    ("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 188, 128, 97_200),
    ("rtx-6000-ada", "NVIDIA RTX 6000 Ada Generation", (8, 9), 142, 96, 48_500),
    ("rtx-a6000", "NVIDIA RTX A6000", (8, 6), 84, 6, 48_500),
    ("rtx-a5000", "NVIDIA RTX A5000", (8, 6), 64, 6, 24_100),
    ("rtx-a4000", "NVIDIA RTX A4000", (8, 6), 48, 4, 15_900),
    ("rtx-5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 96, 32_100),
    ("rtx-5080", "NVIDIA GeForce RTX 5080", (12, 0), 84, 64, 15_800),
    ("rtx-5070", "NVIDIA GeForce RTX 5070", (12, 0), 48, 48, 11_700),
    ("rtx-4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 72, 24_000),
    ("rtx-4080", "NVIDIA GeForce RTX 4080", (8, 9), 76, 64, 15_900),
    ("rtx-4070", "NVIDIA GeForce RTX 4070", (8, 9), 46, 36, 11_800),
    ("rtx-4060", "NVIDIA GeForce RTX 4060", (8, 9), 24, 24, 7_700),
    ("rtx-3090", "NVIDIA GeForce RTX 3090", (8, 6), 82, 6, 24_100),
    ("rtx-3080", "NVIDIA GeForce RTX 3080", (8, 6), 68, 5, 9_800),
    ("rtx-3060", "NVIDIA GeForce RTX 3060", (8, 6), 28, 3, 11_900),
    ("rtx-2080-ti", "NVIDIA GeForce RTX 2080 Ti", (7, 5), 68, 5, 10_800),
    ("gb10", "NVIDIA GB10", (12, 1), 48, 24, 114_000),
    ("rtx-5090-laptop", "NVIDIA GeForce RTX 5090 Laptop GPU", (12, 0), 82, 64, 23_900),
    ("rtx-4090-laptop", "NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 76, 64, 15_900),
    ("rtx-4080-laptop", "NVIDIA GeForce RTX 4080 Laptop GPU", (8, 9), 58, 48, 11_800),
    ("rtx-4070-laptop", "NVIDIA GeForce RTX 4070 Laptop GPU", (8, 9), 36, 32, 7_700),
    ("rtx-4060-laptop", "NVIDIA GeForce RTX 4060 Laptop GPU", (8, 9), 24, 32, 7_700),
    ("rtx-4050-laptop", "NVIDIA GeForce RTX 4050 Laptop GPU", (8, 9), 20, 24, 5_700),
    ("rtx-3060-laptop", "NVIDIA GeForce RTX 3060 Laptop GPU", (8, 6), 30, 3, 5_700),
    ("a100-1g.5gb", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), 14, 5, 4_800),
    ("a100-2g.10gb", "NVIDIA A100-SXM4-40GB MIG 2g.10gb", (8, 0), 28, 10, 9_800),
    ("a100-3g.20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", (8, 0), 42, 20, 19_900),
    ("a100-1g.10gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", (8, 0), 14, 5, 9_700),
    ("a100-2g.20gb", "NVIDIA A100-SXM4-80GB MIG 2g.20gb", (8, 0), 28, 10, 19_900),
    ("a100-3g.40gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", (8, 0), 42, 20, 40_100),
    ("h100-1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, 6, 9_900),
    ("h100-2g.20gb", "NVIDIA H100 80GB HBM3 MIG 2g.20gb", (9, 0), 32, 12, 20_000),
    ("h100-3g.40gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", (9, 0), 60, 25, 40_300),
];
/// The share of a card within which the simulation's own error could decide the answer.
const MARGIN_PERCENT: u64 = 2;
const MEASURED: [&str; 2] = ["h100", "h200"];

impl Card {
    /// Case, the marks between words, and a leading "rtx" do not matter.
    pub fn named(model: &str) -> Result<Card, String> {
        let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "").replace("rtx", "");
        let wanted = if plain(model) == "h10080gb" { "h100".into() } else { plain(model) };
        let Some(&(model, name, capability, multiprocessors, l2, usable)) =
            MODELS.iter().find(|known| plain(known.0) == wanted)
        else {
            let known: Vec<_> = MODELS.iter().map(|known| known.0).collect();
            return Err(format!("the known cards are {}. For another, give --memory SIZE", known.join(", ")));
        };
        let chip = Chip::new(name, capability, multiprocessors, l2);
        Ok(Card { model, is_measured: MEASURED.contains(&model), ..Card::new(chip, usable * MIB) })
    }

    /// Models parted by commas, or `all`. The smallest comes first.
    pub fn list(models: &str) -> Result<Vec<Card>, String> {
        let mut cards: Vec<Card> = if models.eq_ignore_ascii_case("all") {
            MODELS.iter().map(|known| Card::named(known.0)).collect::<Result<_, _>>()?
        } else {
            models.split(',').map(Card::named).collect::<Result<_, _>>()?
        };
        cards.sort_by_key(|card| (card.usable_bytes, card.model));
        cards.dedup_by_key(|card| card.model);
        Ok(cards)
    }

    /// Whether it runs a build for these architectures, such as `sm_75 sm_90a compute_120`. Machine code runs on
    /// later chips of its own generation, and PTX on every later chip.
    fn runs(&self, architectures: &str) -> bool {
        let own = self.chip.major * 10 + self.chip.minor;
        architectures.split_whitespace().filter_map(|name| name.split_once('_')).any(|(kind, number)| {
            let built = number.trim_end_matches(char::is_alphabetic).parse::<i32>();
            built.is_ok_and(|built| built <= own && (kind == "compute" || built / 10 == self.chip.major))
        })
    }

    /// With no model given, it poses as an A100.
    pub fn with_memory(model: Option<Card>, usable_bytes: u64) -> Card {
        match model {
            Some(card) => Card { model: card.model, ..Card::new(card.chip, usable_bytes) },
            None => Card::new(Chip::default(), usable_bytes),
        }
    }

    /// Whether it can be rented or bought by itself, unlike a laptop's chip or a MIG instance such as `a100-1g.5gb`.
    pub fn is_whole_card(&self) -> bool {
        !self.model.ends_with("-laptop") && !self.model.contains("g.")
    }

    /// Managed memory then has nowhere else to go when the card is full.
    pub fn shares_hosts_memory(&self) -> bool {
        self.model == "gb10"
    }

    /// The most that a job can need, and be said to fit.
    pub fn room(&self) -> u64 {
        self.usable_bytes - self.usable_bytes * MARGIN_PERCENT / 100
    }

    fn new(chip: Chip, usable_bytes: u64) -> Card {
        // Every thread that can be resident has a stack of 1 KiB. The rest makes up an H100's 630 MiB.
        let stacks = (chip.multiprocessors * chip.threads_per_multiprocessor()) as u64 * KIB;
        let context_bytes = (366 * MIB + stacks).next_multiple_of(2 * MIB);
        Card { model: "custom", chip, usable_bytes, context_bytes, is_measured: false }
    }
}

/// The job's PyTorch cannot run on a card.
#[derive(Debug)]
pub struct NoKernels {
    card: String,
    /// PyTorch's version, and the architectures that it was built for.
    pub(crate) kernels: (String, String),
}

impl NoKernels {
    pub(crate) fn check(card: &Card, kernels: &(String, String)) -> Result<(), NoKernels> {
        let chip = &card.chip;
        let name = || format!("{} (sm_{}{})", chip.name(), chip.major, chip.minor);
        if card.runs(&kernels.1) { Ok(()) } else { Err(NoKernels { card: name(), kernels: kernels.clone() }) }
    }
}

impl fmt::Display for NoKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let NoKernels { card, kernels: (version, built) } = self;
        write!(
            f,
            "PyTorch {version} has no kernels for the {card}, only for {built}. Install a build that has them"
        )
    }
}

impl std::error::Error for NoKernels {}

/// By the name that the driver gives.
pub fn model_of(name: &str) -> Option<&'static str> {
    MODELS.iter().find(|known| known.1 == name).map(|known| known.0)
}

/// Cards are sold by the "GB" that is a GiB, so the two mean the same here.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const USAGE: &str = "give a size from 1GiB to 1024GiB with its unit, such as 24GiB or 23000MiB";
    let Bytes(bytes) = text.parse().or(Err(USAGE))?;
    if (GIB..=1024 * GIB).contains(&bytes) { Ok(bytes) } else { Err(USAGE) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h100_has_the_measured_figures() {
        let card = Card::named("H100").unwrap();
        assert_eq!((card.usable_bytes, card.context_bytes), (85_017_493_504, 630 * MIB));
        assert!(card.is_measured && !Card::named("RTX 4090").unwrap().is_measured);
    }

    #[test]
    fn a_list_takes_short_names_and_puts_the_smallest_first() {
        let models = |text| Card::list(text).unwrap().iter().map(|card| card.model).collect::<Vec<_>>();
        assert_eq!(models("h100,4090,RTX 4090,a4000"), ["rtx-a4000", "rtx-4090", "h100"]);
        assert_eq!(models("all").len(), MODELS.len());
        assert!(Card::list("t4,").is_err());
    }

    #[test]
    fn a_card_runs_its_generations_kernels_and_earlier_ptx() {
        let runs = |model, built| Card::named(model).unwrap().runs(built);
        assert!(runs("4090", "sm_75 sm_86") && runs("h100", "sm_90a") && runs("5090", "sm_90 compute_90"));
        assert!(!runs("v100-16gb", "sm_75 compute_120") && !runs("5090", "sm_80 sm_90"));
    }

    #[test]
    fn the_manual_lists_every_card() {
        let manual = include_str!("../../../docs/fit.md");
        MODELS.iter().for_each(|(model, ..)| assert!(manual.contains(&format!("`{model}`")), "{model}"));
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["24GiB", "24 GB", "24g", "24576MiB", "24.0gib", "25769803776"] {
            assert_eq!(parse_size(text), Ok(24 * GIB), "{text}");
        }
        for text in ["", "24", "-24GiB", "0GiB", "nanGiB", "24 cards", "9TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
