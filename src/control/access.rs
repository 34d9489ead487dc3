//! Checks the privileges of the caller of a request.

use super::Refusal;
use crate::config::{Config, Privilege, Trigger, User};
use crate::matching::{PathSet, Paths, Pattern};

/// Who makes a request.
#[derive(Debug, Clone)]
pub enum Caller {
    /// A caller on this machine while no users are configured, who may do everything.
    Local,
    /// A user who has logged in, with their name.
    User(String, User),
}

impl Caller {
    pub(super) fn name(&self) -> Option<&str> {
        if let Self::User(name, _) = self { Some(name) } else { None }
    }

    /// Whether the caller has any of the privileges on all of the path.
    pub(super) fn may(&self, privileges: &[Privilege], path: &impl Paths) -> bool {
        let Self::User(_, user) = self else { return true };
        privileges.iter().any(|privilege| user.may(*privilege, path))
    }

    /// Whether the caller may read all series that a trigger reads, and so whatever it makes of them.
    pub(super) fn may_read_inputs(&self, trigger: &Trigger) -> bool {
        self.may(&[Privilege::ReadData], &trigger.selector.path)
            && trigger.also_reads().all(|path| self.may(&[Privilege::ReadData], path))
    }

    /// Returns the paths on which the caller has READ_DATA.
    pub(super) fn readable_paths(&self) -> Vec<Pattern> {
        match self {
            Self::Local => vec![Pattern::everything()],
            Self::User(_, user) => user.paths(Privilege::ReadData).cloned().collect(),
        }
    }

    /// Requires the privilege on each path. The error names the path, so use this only for paths that the
    /// caller has written.
    pub(super) fn require<'a, P: Paths + 'a>(
        &self,
        privilege: Privilege,
        paths: impl IntoIterator<Item = &'a P>,
    ) -> Result<(), Refusal> {
        for path in paths {
            if !self.may(&[privilege], path) {
                return Err(Refusal::forbidden(format!("this needs {privilege} on all of {path}")));
            }
        }
        Ok(())
    }

    /// Requires one of the privileges on any path. Call this first, so that a caller who has none learns
    /// nothing about what exists.
    pub(super) fn require_anywhere(&self, privileges: &[Privilege]) -> Result<(), Refusal> {
        match self {
            Self::User(_, user) if !privileges.iter().any(|privilege| user.has_anywhere(*privilege)) => {
                let names = Vec::from_iter(privileges.iter().map(Privilege::to_string));
                Err(Refusal::forbidden(format!("this needs {}", names.join(" or "))))
            }
            _ => Ok(()),
        }
    }

    /// Requires the privilege on a trigger's path, without revealing that path in the error.
    pub(super) fn require_on_trigger(&self, privilege: Privilege, path: &PathSet) -> Result<(), Refusal> {
        if !self.may(&[privilege], path) {
            return Err(Refusal::forbidden(format!("this needs {privilege} on all of the trigger's path")));
        }
        Ok(())
    }

    /// Returns the same caller under a later configuration, or `None` if their login has ended. Long-running
    /// work uses this to check privileges again.
    pub(super) fn under(&self, config: &Config) -> Option<Self> {
        let Self::User(name, user) = self else { return config.users.is_empty().then_some(Self::Local) };
        let now = config.users.get(name)?;
        let has_same_login = now.password_hash == user.password_hash && now.token_hash == user.token_hash;
        has_same_login.then(|| Self::User(name.clone(), now.clone()))
    }
}

/// Returns what a trigger reads beside its path. What `latest` names is left out if the caller may read it anyway.
pub(super) fn further_reads<'a>(
    trigger: &'a Trigger,
    caller: &'a Caller,
) -> impl Iterator<Item = &'a Pattern> {
    let unreadable = trigger.logic.follows.iter().filter(|path| !caller.may(&[Privilege::ReadData], *path));
    trigger.analysis.also_reads.iter().chain(unreadable)
}

/// Returns patterns that cover all that a trigger can write to a database, directly or by way of one of our
/// sources.
pub(super) fn writes(trigger: &Trigger, config: &Config) -> Vec<Pattern> {
    if trigger.logic.script.is_some() && trigger.logic.sinks.iter().any(|sink| sink.cql.is_some()) {
        return vec![Pattern::everything()];
    }
    let reaches_database = trigger.is_before || trigger.sinks.iter().any(|sink| config.comes_back(sink));
    let own = if !reaches_database {
        Vec::new()
    } else if trigger.logic.script.is_some() {
        vec![Pattern::everything()]
    } else {
        trigger.analysis.writes.clone()
    };
    own.into_iter().chain(config.renamed_outputs(trigger).into_iter().map(|(_, series)| series)).collect()
}
