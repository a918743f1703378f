//! Answers the flow analysis's questions from the libraries' tables, with each call's arguments taken into account.

use vramscope_libraries::Behaviour;
use vramscope_libraries::torch::calls::{TENSOR_ATTRIBUTES, describes_tensor};
use vramscope_source::Call;
use vramscope_source::flow::{Effect, Gives, Library, Link, ModelMethod, Operation};

/// With these a function gives another kind of result than its row says, or writes to an argument.
const UNKNOWN_OPTIONS: [&str; 4] = ["out", "return_indices", "size_average", "reduce"];

pub struct Operators {
    /// A hook may do anything with a model's inputs and outputs.
    pub has_hooks: bool,
}

impl Library for Operators {
    fn function(&self, name: &str, call: Call) -> Option<Effect> {
        Some(match Behaviour::of(name)? {
            Behaviour::Layer(&behaviour) => {
                Effect::Layer(operation(behaviour, Some(call), 0).filter(|_| !self.has_hooks))
            }
            Behaviour::Saves => Effect::Saves,
            Behaviour::Restores => Effect::Restores,
            Behaviour::Pipeline => Effect::Pipeline,
            Behaviour::List => Effect::List,
            Behaviour::Runs => Effect::Runs,
            Behaviour::Object | Behaviour::Mode => Effect::Object,
            behaviour => Effect::Operation(operation(behaviour, Some(call), 1)?),
        })
    }

    fn tensor_method(&self, name: &str, call: Call) -> Option<Operation> {
        operation(Behaviour::of(&format!("Tensor.{name}"))?, Some(call), 0)
    }

    fn tensor_attribute(&self, name: &str) -> Option<Option<Operation>> {
        let row = TENSOR_ATTRIBUTES.iter().find(|(names, _)| names.split(' ').any(|known| known == name));
        row.map(|&(_, behaviour)| operation(behaviour, None, 0)).or(describes_tensor(name).then_some(None))
    }

    fn is_model_class(&self, name: &str) -> bool {
        Behaviour::of(name) == Some(Behaviour::ModelClass)
    }

    fn model_method(&self, name: &str, call: Call) -> Option<ModelMethod> {
        let has_options = !call.keywords().is_empty() || call.unpacks();
        Some(match Behaviour::of(&format!("Module.{name}"))? {
            Behaviour::Itself => ModelMethod::Itself,
            // `keep_vars` hands out the buffers themselves.
            Behaviour::Inert if call.keyword("keep_vars").is_none() => ModelMethod::Inert,
            Behaviour::Calls(_) if self.has_hooks => ModelMethod::Runs,
            Behaviour::Calls(method) => ModelMethod::Calls(method),
            Behaviour::SetsAttribute if !has_options || call.keyword("persistent").is_some() => {
                ModelMethod::SetsAttribute
            }
            // `assign` keeps the tensors that it is given.
            Behaviour::Restores if call.argument(2, "assign").is_none() && !call.unpacks() => {
                ModelMethod::Restores
            }
            Behaviour::Runs => ModelMethod::Runs,
            _ => return None,
        })
    }

    fn is_transparent(&self, decorator: &str) -> bool {
        Behaviour::of(decorator.trim_end_matches("()")) == Some(Behaviour::Mode)
    }
}

/// The call's first `inputs` arguments are its input. A method's input and a layer's are not among them.
fn operation(behaviour: Behaviour, call: Option<Call>, inputs: usize) -> Option<Operation> {
    let has = |name| call.is_some_and(|call| call.keyword(name).is_some());
    let options = call.map_or(0, |call| call.arguments().len().saturating_sub(inputs));
    let unpacks = call.is_some_and(Call::unpacks);
    if UNKNOWN_OPTIONS.into_iter().any(has) || call.is_some_and(Call::unpacks_keywords) {
        return None;
    }
    let is_whole = options == 0 && !unpacks && !["dim", "axis", "keepdim", "other"].into_iter().any(has);
    let reduction = call.and_then(|call| call.keyword("reduction"));
    let is_reduced = reduction.is_none_or(|how| matches!(how.string(), Some("mean" | "sum")));
    let is_in_place = |position| {
        let flag = call.and_then(|call| call.argument(inputs + position, "inplace"));
        unpacks || flag.is_some_and(|flag| flag.text() != "False")
    };
    let (link, gives) = match behaviour {
        Behaviour::Activates(position) | Behaviour::DropsOut(position) if is_in_place(position) => {
            return operation(Behaviour::Writes, None, 0);
        }
        // The copy is still being written when the call returns.
        Behaviour::Views if has("non_blocking") => return operation(Behaviour::Writes, None, 0),
        Behaviour::Reduces | Behaviour::Selects if is_whole => (Link::Computed, Gives::Scalar),
        // A function has a target too. Any further argument may be the reduction.
        Behaviour::Loss if options <= inputs && !unpacks && is_reduced => (Link::Computed, Gives::Scalar),
        Behaviour::Computes | Behaviour::Activates(_) | Behaviour::Reduces | Behaviour::Loss => {
            (Link::Computed, Gives::Tensor)
        }
        Behaviour::ComputesSeveral => (Link::Computed, Gives::Several),
        Behaviour::Selects | Behaviour::ComputesAnything => (Link::Computed, Gives::Unknown),
        Behaviour::Discrete => (Link::Discrete, Gives::Tensor),
        Behaviour::GivesList => (Link::Discrete, Gives::Unknown),
        Behaviour::Views | Behaviour::DropsOut(_) | Behaviour::Writes => (Link::View, Gives::Tensor),
        Behaviour::Splits => (Link::View, Gives::Several),
        Behaviour::Detaches => (Link::Detached, Gives::Tensor),
        Behaviour::Untracks => (Link::Untracked, Gives::Tensor),
        Behaviour::GivesArray => (Link::Untracked, Gives::Array),
        Behaviour::Reads => return Some(Operation { link: None, gives: Gives::Number, in_place: false }),
        _ => return None,
    };
    Some(Operation { link: Some(link), gives, in_place: behaviour == Behaviour::Writes })
}

#[cfg(test)]
mod tests {
    use vramscope_source::Source;
    use vramscope_source::flow::{Flow, Module};

    use super::*;
    use crate::edits::detach::{continues_graph, ignores_graph};

    const PRELUDE: &str = "import torch, library, collections, dataclasses\nfrom torch import nn\nlog = []\n";

    /// Whether `kept`, the last expression of that name, could be detached. It has the value of `value`.
    fn can_detach(value: &str, program: &str) -> bool {
        let source = Source::parse(&format!("{PRELUDE}kept = {value}\n{program}\n"));
        let helper = Source::parse("seen = []\ndef note(x): seen.append(x)\ndef show(x): print(x)\n");
        let module = |name, source| Module { names: vec![name], is_package: false, source };
        let modules = [module("__main__", &source), module("helper", &helper)];
        let Some(flow) = Flow::analyse(&modules, Operators { has_hooks: false }) else { return false };
        let kept = source.references("kept").pop().unwrap();
        flow.uses(kept, continues_graph).unwrap().iter().all(ignores_graph)
    }

    #[test]
    fn values_that_are_only_computed_with_and_read_can_be_detached() {
        for program in [
            "log.append(kept); print(log[-1].item(), len(log), float(sum(log) / len(log)))",
            "log.append(kept); print(f'{torch.stack(log).mean():.3f}', '%s %.2f' % (1, log[0]), '{} {:g}'.format(1, log[0]))",
            "log.append((1, kept))\nfor step, value in log: print(step, value.detach().cpu().numpy())",
            "log.append({'step': 1, 'loss': kept}); print([row['step'] for row in log], max(row['loss'] for row in log) > 1)",
            "total = 0\ntotal += kept\ntotal /= 3\nif total < 1: print(round(total.item(), 2))",
            "sums = collections.defaultdict(float); sums['a'] += kept\nfor k, v in sums.items(): print(k, int(v))",
            "buffer = torch.zeros(3); buffer[0] = buffer.copy_(kept)[1]; print(buffer.sum().item())",
            "class M:\n  def __init__(self): self.n = self.sum = 0\n  def add(self, v, n=1): self.sum += v * n\n  @property\n  def mean(self): return self.sum / self.n\nm = M(); m.add(kept); print(m.n, m.mean.item())",
            "class N(nn.Module):\n  def __init__(self): super().__init__(); self.outs = []\n  def forward(self, x): self.outs.append(kept)\nnn.parallel.DistributedDataParallel(N().to(0))(1)",
            "import logging; logging.getLogger('a').info('%s ' '%.2f', 1, kept)",
            "log.append(kept); library.dump(torch.stack(log).tolist())",
            "import helper; helper.note(kept); print(len(helper.seen))",
            "torch.optim.lr_scheduler.ReduceLROnPlateau(library.optimizer).step(kept)",
        ] {
            assert!(can_detach("library.loss()", program), "{program}");
        }
    }

    #[test]
    fn any_other_use_is_refused() {
        for program in [
            "log.append(kept); log[0].backward()",
            "log.append(kept); (library.weight * sum(log)).backward()",
            "other = log; log.append(kept); print(other)",
            "def show(): print(log[-1] * 2)\nlog.append(kept); show()",
            "lazy = (str(x) for x in log); log.append(kept)",
            "log.append(kept); library.plot(log)",
            "library.history.append(kept)",
            "library.buffer().copy_(kept)",
            "shared = library.buffer(); shared += kept",
            "view = torch.zeros(3); base = view.view(1, 3); view += kept; library.train(base)",
            "log.append(kept); print(log[0].requires_grad)",
            "log.append(kept); print(log[0].label)",
            "log.append(kept); log[0] *= 2",
            "log.append(kept); print(log[0] is library.last, 1)",
            "log.append(kept); print(library.last in log)",
            "{kept: 1}",
            "log.append(kept); torch.save({'log': log}, 'file')",
            "log.append(kept); print(f'{log[0]}')",
            "log.append(kept); print('{} {:g}'.format(log[0], 1))",
            "log.append(kept); print('%s' % log[0])",
            "log.append(kept); print(globals()['log'])",
            "log.append(kept); print(eval('log'))",
            "import gc; log.append(kept); print(gc.get_objects())",
            "def each():\n  yield from log\nlog.append(kept); print(*each())",
            "def show(*items, **more): print(more)\nshow(1, loss=kept)",
            "def outer():\n  total = 0\n  def add(x):\n    nonlocal total\n    total = total + x\n  add(kept); print(total)\nouter()",
            "class M:\n  def add(self, v): self.sum = v\nm = M(); m.add(kept); print(vars(m))",
            "class M:\n  def add(self, v): self.sum = v\n  def __repr__(self): return str(self.sum)\nM().add(kept)",
            "class M:\n  shared = []\nM().shared.append(kept); print(M.shared)",
            "class M(list): pass\nM().append(kept)",
            "class B:\n  def show(self): print(self.x)\nclass M(B): pass\nm = M(); m.x = kept; m.show()",
            "@dataclasses.dataclass\nclass Row:\n  loss: float\nprint(Row(kept))",
            "@library.traced\ndef add(x): log.append(x)\nadd(kept)",
            "class N(nn.Module):\n  def forward(self): self.aux = kept\nnet = nn.Sequential(N()); net()\nfor m in net.modules(): m.aux.backward()",
            "nn.Linear(1, 1)(kept).sum().backward()",
            "import helper; helper.show(kept)",
            "from helper import *; note(kept); print(seen)",
            "log.append(kept)\nmatch log:\n  case [first]: print(first)",
            "raise ValueError(kept)",
            "torch.einsum('i,i', kept, library.weight).backward()",
            "torch.reshape(shape=(1,), input=kept).backward()",
            "import logging; logging.info('%s', kept)",
        ] {
            assert!(!can_detach("library.loss()", program), "{program}");
        }
    }

    #[test]
    fn a_scalar_formats_as_its_number() {
        let program = "total = 0\ntotal += kept\nprint(f'{total / len(log)}')";
        assert!(can_detach("nn.MSELoss()(library.x, library.y)", program));
        assert!(can_detach("library.output().mean()", program));
        assert!(can_detach("nn.MSELoss(reduction='sum')(library.x, library.y)", program));
        assert!(!can_detach("library.output().mean(0)", program));
        assert!(!can_detach("nn.MSELoss(reduction='none')(library.x, library.y)", program));
    }
}
