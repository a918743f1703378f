/// A command that starts a job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher<'a> {
    Program(&'a str),
    /// It follows `python -m`.
    Module(&'a str),
    /// A program that launches only under this one of its subcommands.
    Subcommand(&'a str, &'a str),
}
