//! Reading an object back from the stores, and judging each copy.

use std::fmt;

use crate::message::content::Content;
use crate::store::{self, Store, Stores};

type Found = Result<Option<Content>, store::Error>;

pub enum CopyState {
    Good,
    /// It fails the digest or, where there is none, the stores disagree.
    Different,
    Absent,
    Unreadable(store::Error),
}

pub struct Survey {
    /// One for each store, in order.
    pub copies: Vec<CopyState>,
    /// The bytes of the good copies, if there is one.
    pub content: Option<Content>,
}

impl Survey {
    /// Reads every store's copy with `read`, and compares it with `md5` or else with the others.
    pub fn take(stores: &Stores, md5: Option<&[u8]>, read: impl Fn(&Store) -> Found) -> Self {
        Self::until(stores, md5, read, false)
    }

    /// The same, but it asks no store after the first that has a good copy.
    pub fn first_good(stores: &Stores, md5: &[u8], read: impl Fn(&Store) -> Found) -> Self {
        Self::until(stores, Some(md5), read, true)
    }

    fn until(
        stores: &Stores,
        md5: Option<&[u8]>,
        read: impl Fn(&Store) -> Found,
        one_is_enough: bool,
    ) -> Self {
        let mut content: Option<Content> = None;
        let mut copies = Vec::new();
        for store in stores.iter() {
            let expected = md5.or(content.as_ref().map(|first| &first.md5[..]));
            copies.push(match read(store) {
                Ok(Some(found)) if expected.is_some_and(|md5| md5 != found.md5) => CopyState::Different,
                Ok(Some(found)) => {
                    content = Some(found);
                    CopyState::Good
                }
                Ok(None) => CopyState::Absent,
                Err(error) => CopyState::Unreadable(error),
            });
            if one_is_enough && content.is_some() {
                break;
            }
        }
        // With no digest to go by, being first proves nothing.
        if md5.is_none() && copies.iter().any(|copy| matches!(copy, CopyState::Different)) {
            copies
                .iter_mut()
                .filter(|copy| matches!(copy, CopyState::Good))
                .for_each(|copy| *copy = CopyState::Different);
            content = None;
        }
        Self { copies, content }
    }

    /// The names of the stores whose copy is good.
    pub fn holders(&self, stores: &Stores) -> Vec<String> {
        let good = stores.iter().zip(&self.copies).filter(|(_, copy)| matches!(copy, CopyState::Good));
        good.map(|(store, _)| store.name().to_owned()).collect()
    }

    pub fn any_unreadable(&self) -> bool {
        self.copies.iter().any(|copy| matches!(copy, CopyState::Unreadable(_)))
    }

    pub fn describe(&self, stores: &Stores) -> String {
        let each = stores.iter().zip(&self.copies).map(|(store, copy)| format!("{}: {copy}", store.name()));
        each.collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for CopyState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Good => formatter.write_str("good"),
            Self::Different => formatter.write_str("different"),
            Self::Absent => formatter.write_str("missing"),
            Self::Unreadable(error) if error.code == "AccessDenied" => {
                write!(formatter, "cannot read, as with write-only credentials ({error})")
            }
            Self::Unreadable(error) => write!(formatter, "cannot read ({error})"),
        }
    }
}
