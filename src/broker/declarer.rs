//! Declaring again and again, since nothing announces a deleted queue or binding.

use super::link::Link;
use super::{Broker, Error, topology};

/// It has a connection of its own. On a consumer's, each answer would wait behind its deliveries.
pub struct Declarer {
    broker: Broker,
    link: Option<Link>,
}

impl Declarer {
    pub fn new(broker: &Broker) -> Self {
        Self { broker: broker.clone(), link: None }
    }

    pub fn declare(&mut self) -> Result<(), Error> {
        let declare = |link: Link| topology::declare(&link, &self.broker.config).map(|()| link);
        // The kept connection may have closed while it was idle.
        let link = self.link.take().and_then(|link| declare(link).ok());
        self.link = Some(link.map_or_else(|| Link::open(&self.broker).and_then(declare), Ok)?);
        Ok(())
    }
}
