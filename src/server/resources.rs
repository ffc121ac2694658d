//! What a config gives a server of its machine: cores, memory, certificates and ports.
//!
//! All of it is checked first, so that a mistake in the settings is reported before a long recovery.

use std::thread;

use super::certificates::Certificates;
use super::listeners::Listeners;
use super::startup::Settings;
use super::{Config, Error, monitor, tokens};
use crate::catalog::MemoryLimit;
use crate::context::REACTORS_MAX;
use crate::oauth::KeySource;
use crate::system;

pub struct Resources {
    pub reactors: u16,
    /// See [`Config::other_cores`].
    pub other_cores: Vec<usize>,
    pub memory_limit: u64,
    pub definitions_limit: MemoryLimit,
    pub certificates: Option<Certificates>,
    pub key_source: Option<KeySource>,
}

impl Resources {
    pub fn check(config: &Config) -> Result<Self, Error> {
        let resources = Self::read(config)?;
        // These sockets are closed again, or clients could connect before the broker is ready.
        Listeners::bind(&config.listeners(), None)?;
        Ok(resources)
    }

    /// Checks all but the ports.
    pub fn read(config: &Config) -> Result<Self, Error> {
        check_cores(config)?;
        let other_cores = config.other_cores();
        let certificates = config.tls.as_ref().map(Certificates::load).transpose()?;
        let key_source = config.oauth.as_ref().map(tokens::key_source).transpose()?;
        let memory_limit = monitor::memory_limit(config).map_err(Error::new)?;
        let reactors = config.cores.len().max(1) as u16;
        let definitions_limit = MemoryLimit::new(memory_limit, reactors);
        Ok(Self { reactors, other_cores, memory_limit, definitions_limit, certificates, key_source })
    }

    pub fn settings(&self, config: &Config) -> Settings {
        let (reactors, definitions_limit) = (self.reactors, Some(self.definitions_limit));
        let ids_limit = (self.memory_limit / 3).try_into().unwrap_or(usize::MAX);
        Settings { reactors, places_remotely: config.places_remotely, definitions_limit, ids_limit }
    }
}

fn check_cores(config: &Config) -> Result<(), Error> {
    if config.cores.len() > REACTORS_MAX {
        return Err(Error::new(format!("{} cores were named, and the limit is {REACTORS_MAX}", config.cores.len())));
    }
    // A core that the kernel isolates is not listed as allowed, but a thread can still be pinned to it. So each core is
    // tried, on a thread that then ends.
    let missing =
        thread::scope(|scope| scope.spawn(|| config.cores.iter().find(|core| system::pin(&[**core]).is_err())).join());
    if let Ok(Some(core)) = missing {
        let allowed = system::allowed_cores();
        return Err(Error::new(format!("core {core} does not exist or may not be used; this process has {allowed:?}")));
    }
    Ok(())
}

/// A number from the system's secure source, which cannot fail once the system has booted.
pub fn random() -> u64 {
    getrandom::u64().expect("the system has random numbers")
}
