//! What a program was doing when it failed, as far as its traceback and the lines around it show.

use vramscope_import::text::{Backend, Failure, Frame, Message, System};
use vramscope_libraries::{Installed, Library, LoggedFrame, Origin, Purpose};

/// The failing operation is within this many frames of the innermost. A module's call alone takes three.
const FAILING_FRAMES: usize = 4;

/// A serving engine's stages. Each engine sizes its memory by its own settings, so these come before all else.
const SERVING: [Purpose; 6] = [
    Purpose::Waking,
    Purpose::CapturesGraphs,
    Purpose::Profiles,
    Purpose::LoadsServedWeights,
    Purpose::PromptLogprobs,
    Purpose::Serving,
];

/// Where the frames that show an activity may lie.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Anywhere,
    /// No forward or backward pass lies between them and the failure. An optimizer's step can run a whole pass.
    Innermost,
}

/// The first that a traceback shows is its activity. Each comes before those inside which it can happen.
const ACTIVITIES: [(Purpose, Scope); 18] = [
    (Purpose::ComputeBuffer, Scope::Anywhere),
    (Purpose::MakesKvCache, Scope::Anywhere),
    (Purpose::Save, Scope::Innermost),
    (Purpose::ImageDecoding, Scope::Anywhere),
    (Purpose::ImageGeneration, Scope::Anywhere),
    (Purpose::Generation, Scope::Anywhere),
    (Purpose::MakesOptimizerState, Scope::Innermost),
    (Purpose::OptimizerStep, Scope::Innermost),
    (Purpose::TorchLoad, Scope::Innermost),
    (Purpose::QuantisedPreparation, Scope::Innermost),
    (Purpose::Load, Scope::Innermost),
    (Purpose::Build, Scope::Innermost),
    (Purpose::GathersPredictions, Scope::Innermost),
    (Purpose::Evaluation, Scope::Anywhere),
    (Purpose::Trainer, Scope::Anywhere),
    (Purpose::Backward, Scope::Anywhere),
    (Purpose::ActivationCheckpointing, Scope::Anywhere),
    (Purpose::NoGrad, Scope::Anywhere),
];

/// Operations whose own result is large, and which have a cure of their own.
const OPERATIONS: [Purpose; 3] = [Purpose::EagerAttention, Purpose::FusedAttention, Purpose::Loss];

/// A purpose, and the library whose frame or words showed it.
#[derive(Clone, Copy)]
struct Sign {
    library: &'static Library,
    purpose: Purpose,
    /// How many frames lie between it and the failure.
    depth: usize,
}

#[derive(Clone)]
pub struct Context {
    pub system: System,
    /// Such as saving, loading or training.
    pub activity: Option<Purpose>,
    /// The library whose wording the message has, if the log names that library too.
    pub author: Option<&'static Library>,
    /// The serving engine whose settings apply.
    pub engine: Option<&'static Library>,
    /// The innermost frame is of a package of which nothing is known, as a compiled extension's wrapper is.
    pub is_in_unknown_package: bool,
    /// The innermost frame is PyTorch's, so one of its own operators failed.
    pub is_in_pytorch: bool,
    /// The user's frames, innermost first.
    pub users_frames: Vec<Frame>,
    signs: Vec<Sign>,
}

impl Context {
    pub fn of(failure: &Failure) -> Context {
        let Failure { message, frames, setting, .. } = failure;
        let classes: Vec<LoggedFrame> = classify(frames);

        let quoted = setting.signs.iter().map(|&(library, purpose)| Sign { library, purpose, depth: 0 });
        let mut signs: Vec<Sign> = quoted.collect();
        for (depth, frame) in classes.iter().enumerate() {
            signs.extend(frame.purposes.iter().map(|&(library, purpose)| Sign { library, purpose, depth }));
        }
        if let Message::Server(engine, _) = message {
            signs.insert(0, Sign { library: engine, purpose: Purpose::Serving, depth: 0 });
        }

        let users = frames.iter().zip(&classes).filter(|(_, class)| class.origin == Origin::User);
        let is_on_mac = matches!(message, Message::MetalBuffer { .. })
            || matches!(message, Message::Allocator(allocation) if allocation.backend == Backend::Mps);
        Context {
            system: if is_on_mac { System::Mac } else { setting.system },
            activity: activity(&signs),
            author: message.possible_authors().into_iter().find(|library| setting.named.contains(library)),
            engine: signs.iter().find(|sign| sign.purpose == Purpose::Serving).map(|sign| sign.library),
            is_in_unknown_package: (classes.first())
                .is_some_and(|class| class.origin == Origin::Package && class.library.is_none()),
            is_in_pytorch: classes.first().is_some_and(|class| class.origin == Origin::PyTorch),
            users_frames: users.map(|(frame, _)| frame.clone()).collect(),
            signs,
        }
    }

    pub fn shows(&self, purpose: Purpose) -> bool {
        self.signs.iter().any(|sign| sign.purpose == purpose)
    }

    /// Whether the very operation that failed has this purpose.
    pub fn failed_in(&self, purpose: Purpose) -> bool {
        self.signs.iter().any(|sign| sign.purpose == purpose && sign.depth < FAILING_FRAMES)
    }

    pub fn operation(&self) -> Option<Purpose> {
        // A model's `forward` is a few frames above most operations, so the innermost sign decides.
        let failing = self.signs.iter().filter(|sign| sign.depth < FAILING_FRAMES);
        failing
            .filter(|sign| OPERATIONS.contains(&sign.purpose))
            .min_by_key(|sign| sign.depth)
            .map(|sign| sign.purpose)
    }

    /// A library's own remedy for a failure in `purpose`. Only a library that the log shows at work is asked.
    pub fn remedy(&self, purpose: Purpose) -> Option<&'static str> {
        let is_shown_by = |library: &Library, purposes: &[Purpose]| {
            self.signs.iter().any(|sign| sign.library == library && purposes.contains(&sign.purpose))
        };
        let rows = Library::all()
            .iter()
            .flat_map(|&library| library.logs.remedies.iter().map(move |row| (library, row)));
        let mut fitting = rows.filter(|(library, (purposes, _))| {
            purposes[0] == purpose
                && purposes.iter().all(|&it| self.shows(it))
                && is_shown_by(library, purposes)
        });
        fitting.next().map(|(_, &(_, remedy))| remedy)
    }
}

/// A user's folder may have a library's name. So a file that is not installed is the library's only if it lies
/// under `src` as in a checkout, or if the traceback has a second file of that library.
fn classify(frames: &[Frame]) -> Vec<LoggedFrame> {
    let paths: Vec<String> = frames.iter().map(|frame| frame.file.replace('\\', "/")).collect();
    let classify_as = |frame: &Frame, path: &str| {
        let [function, source] =
            [&frame.function, &frame.source].map(|text| text.as_deref().unwrap_or_default());
        LoggedFrame::new(path, function, source)
    };
    let mut classes: Vec<_> =
        frames.iter().zip(&paths).map(|(frame, path)| classify_as(frame, path)).collect();
    let libraries: Vec<_> = classes.iter().map(|class| class.library).collect();
    for (index, path) in paths.iter().enumerate() {
        let Some(library) = libraries[index] else { continue };
        let is_under_src =
            library.logs.source_folders.iter().any(|folder| path.contains(&format!("src/{folder}")));
        let has_second_file =
            paths.iter().zip(&libraries).any(|(other, &its)| other != path && its == Some(library));
        if Installed::classify_by_path(path, "").is_users() && !is_under_src && !has_second_file {
            classes[index] = classify_as(&frames[index], path.rsplit('/').next().unwrap_or(path));
        }
    }
    classes
}

fn activity(signs: &[Sign]) -> Option<Purpose> {
    let depth_of = |purpose| signs.iter().filter(|sign| sign.purpose == purpose).map(|sign| sign.depth).min();
    if depth_of(Purpose::Serving).is_some() {
        return SERVING.into_iter().find(|&stage| depth_of(stage).is_some());
    }
    let pass = [Purpose::Forward, Purpose::Backward, Purpose::Closure].into_iter().filter_map(depth_of).min();
    let is_shown = |&(purpose, scope): &(Purpose, Scope)| {
        depth_of(purpose)
            .is_some_and(|depth| scope == Scope::Anywhere || pass.is_none_or(|pass| depth < pass))
    };
    ACTIVITIES.into_iter().find(is_shown).map(|(purpose, _)| purpose)
}
