//! The one path by which a load is judged, whether it is only validated or will really be made.

use plimsoll_placement::{Budget, Bytes, Choice, Device, HOST, HostMemory, Placement, Request, Settings};
use plimsoll_placement::{SettingsError, Streaming, Table, longest_context, place};

use crate::budget::{Account, accounts};
use crate::{Hold, Plan, Refusal, remedies};

/// A priced model: a [`Table`], with whatever else its engine needs to load exactly that.
pub trait Priced {
    /// The numbers.
    fn table(&self) -> &Table;
}

impl Priced for Table {
    fn table(&self) -> &Table {
        self
    }
}

/// Proof that a load fits. Only [`review`] makes one.
#[derive(Debug)]
pub struct Admitted<T> {
    request: Request,
    priced: T,
    placement: Placement,
    plan: Plan,
}

impl<T> Admitted<T> {
    /// The request that was admitted. Its streaming is on if that is what made it fit.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// The model as it was priced for that request.
    pub fn priced(&self) -> &T {
        &self.priced
    }

    /// Where everything goes.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The same, as users see it.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }
}

/// The guard's answer.
#[derive(Debug)]
pub enum Verdict<T> {
    /// It fits.
    Admitted(Box<Admitted<T>>),
    /// It does not, and the plan says why.
    Refused(Box<Plan>),
}

impl<T> Verdict<T> {
    /// The plan, whether it fits or not.
    pub fn plan(&self) -> &Plan {
        match self {
            Self::Admitted(admitted) => admitted.plan(),
            Self::Refused(plan) => plan,
        }
    }
}

/// Judges `settings` on `machine`, around `holds`.
///
/// `tabulate` prices the model for a request. It must be pure, and is called again for each remedy that is tried.
pub fn review<T: Priced, E: From<SettingsError>>(
    settings: &Settings,
    machine: &[Device],
    holds: &[Hold],
    tabulate: impl Fn(&Request) -> Result<T, E>,
) -> Result<Verdict<T>, E> {
    let judge = Judge { machine, holds, tabulate };
    let (request, priced) = judge.settle(settings)?;
    let trial = judge.trial(&request, priced.table());
    let mut plan = Plan::new(&trial);
    let Some(refusal) = &mut plan.refusal else {
        let placement = trial.placement;
        return Ok(Verdict::Admitted(Box::new(Admitted { request, priced, placement, plan })));
    };
    refusal.remedies = remedies::find(&judge, settings, &trial);
    Ok(Verdict::Refused(Box::new(plan)))
}

pub(crate) struct Judge<'a, F> {
    machine: &'a [Device],
    holds: &'a [Hold],
    tabulate: F,
}

impl<T: Priced, E: From<SettingsError>, F: Fn(&Request) -> Result<T, E>> Judge<'_, F> {
    /// The request and its prices, with streaming turned on if it may be and only that fits.
    pub(crate) fn settle(&self, settings: &Settings) -> Result<(Request, T), E> {
        let (request, priced) = self.price(settings)?;
        let table = priced.table();
        if request.streaming == Streaming::Auto
            && table.moe_layers() > 0
            && self.trial(&request, table).placement.over.is_some()
        {
            let mut streamed = request.clone();
            streamed.streaming = Streaming::On;
            let priced = (self.tabulate)(&streamed)?;
            if self.trial(&streamed, priced.table()).refusal().is_none() {
                return Ok((streamed, priced));
            }
        }
        Ok((request, priced))
    }

    /// The request and its prices, as the settings stand.
    pub(crate) fn price(&self, settings: &Settings) -> Result<(Request, T), E> {
        let request = settings.resolve(self.machine)?;
        (self.tabulate)(&request).map(|priced| (request, priced))
    }

    pub(crate) fn trial<'a>(&self, request: &'a Request, table: &'a Table) -> Trial<'a> {
        let accounts = accounts(request, self.machine, self.holds);
        let budgets: Vec<Budget> = accounts.iter().map(|account| account.budget).collect();
        Trial { request, table, placement: place(table, request, &budgets), accounts, budgets }
    }
}

/// One request, placed.
pub(crate) struct Trial<'a> {
    pub(crate) request: &'a Request,
    pub(crate) table: &'a Table,
    pub(crate) accounts: Vec<Account>,
    budgets: Vec<Budget>,
    pub(crate) placement: Placement,
}

impl Trial<'_> {
    /// Each stage's choice.
    pub(crate) fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.table.stages().iter().zip(&self.placement.choices).map(|(stage, &choice)| &stage.choices[choice])
    }

    pub(crate) fn longest_context(&self, most: u32) -> Option<u32> {
        longest_context(self.table, self.request, &self.budgets, most)
    }

    /// Why this does not fit, with no remedies yet.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        let size = |bytes: Bytes| format!("{bytes} ({} bytes)", bytes.0);
        let refusal = |index: usize, need: Bytes, budget: Bytes, message: String| Refusal {
            device: self.request.devices[index].id.clone(),
            need,
            budget,
            message,
            remedies: Vec::new(),
        };
        let Some(index) = self.placement.over else {
            let (need, limit) = (self.placement.usage[HOST].weights, self.request.devices[HOST].lock_limit?);
            let message =
                format!("CPU needs {} locked, and the limit (ulimit -l) is {}", size(need), size(limit));
            return (self.request.host_memory == HostMemory::Pinned && need > limit)
                .then(|| refusal(HOST, need, limit, message));
        };
        let (device, account, need) =
            (&self.request.devices[index], &self.accounts[index], self.placement.need[index]);
        let budget = account.budget.limit?;
        let mut message = format!("{} needs {}, and its budget is {}", device.id, size(need), size(budget));
        if !account.stated {
            message += &format!(
                ": {} free, less {} set aside",
                device.available(),
                account.reserve + account.margin
            );
        }
        if !account.holders.is_empty() {
            message += &format!("; {} is held for {}", account.held, account.holders.join(", "));
        }
        Some(refusal(index, need, budget, message))
    }
}
