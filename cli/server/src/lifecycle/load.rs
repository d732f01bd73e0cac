//! A load from its verdict to its end. If it fails or is cancelled, whatever it stopped comes back.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use plimsoll_placement::Settings;
use serde::Serialize;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use utoipa::ToSchema;

use super::link::Link;
use super::model::{Facts, Model};
use super::{Load, Models};
use crate::metrics::Meter;
use crate::plan::Plan;
use crate::protocol::{Action, Command, Loaded, Located, Progress, Question, Verdict};
use crate::remembered::Remembered;
use crate::{Error, Kind, Result, Source, limits, lock, log};

/// What a request for a load or a validation asks.
pub(crate) struct Order {
    /// The string that the client gave, and the model that it stands for.
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) settings: Settings,
    pub(crate) companions: [Option<Source>; 2],
    pub(crate) remember: bool,
    pub(crate) replace: Option<String>,
    /// Whether this is the model on the server's command line.
    pub(crate) is_first: bool,
}

/// What a load did, or would do.
#[derive(Serialize, ToSchema)]
pub(crate) struct Outcome {
    action: Action,
    pub(crate) plan: Plan,
    /// The other models that are unloaded for it.
    evicted: Vec<String>,
    /// Only in a validation: why the load would fail although the plan fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    obstacle: Option<Error>,
}

impl Load {
    fn report(&self, progress: Progress) {
        let _ = self.watcher.as_ref().map(|watcher| watcher.send(progress.clone()));
        *lock(&self.progress) = progress;
    }

    fn enter(&self, stage: &str) {
        self.report(Progress { stage: stage.into(), done: 0, total: 0 });
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut cancelled = self.cancelled.subscribe();
        tokio::select! {
            biased;
            _ = cancelled.wait_for(|&cancelled| cancelled) => Err(Kind::Cancelled.because("the load was cancelled")),
            outcome = work => outcome,
        }
    }

    /// Has a worker carry out a command. A worker that dies of it is a failure that another try would not mend.
    async fn ask<T: serde::de::DeserializeOwned>(&self, link: &Arc<Link>, command: &Command) -> Result<T> {
        let outcome = self.unless_cancelled(link.ask(command, |progress| self.report(progress))).await;
        outcome.map_err(
            |error| if error.kind == Kind::Unavailable { Kind::Failed.because(error) } else { error },
        )
    }
}

impl Models {
    /// What [`load`](Self::load) would do now. Nothing is changed.
    pub(crate) async fn validate(&self, order: &Order) -> Result<Outcome> {
        let verdict = self.judge(order, false).await?;
        let evicted = self.leaving(&verdict).iter().map(|model| model.name()).collect();
        Ok(Outcome { action: verdict.action, plan: verdict.plan, evicted, obstacle: verdict.obstacle })
    }

    /// It runs to its end even if the caller stops waiting. `watcher` hears of its progress.
    pub(crate) async fn load(
        self: &Arc<Self>,
        order: Order,
        watcher: Option<UnboundedSender<Progress>>,
    ) -> Result<Outcome> {
        if self.loads.borrow().len() >= limits::LOADS {
            return Err(
                Kind::QueueFull.because(format_args!("{} loads are under way already", limits::LOADS))
            );
        }
        let progress = Mutex::new(Progress { stage: "waiting".into(), done: 0, total: 0 });
        let load = Arc::new(Load {
            name: order.name.clone(),
            progress,
            watcher,
            cancelled: watch::Sender::new(false),
        });
        self.loads.send_modify(|loads| loads.push(load.clone()));
        let models = self.clone();
        let task = tokio::spawn(async move {
            let outcome = models.carry_out(&order, &load).await;
            models.loads.send_modify(|loads| loads.retain(|other| !Arc::ptr_eq(other, &load)));
            outcome
        });
        task.await.map_err(|error| Kind::Failed.because(error))?
    }

    async fn judge(&self, order: &Order, fresh: bool) -> Result<Verdict> {
        let replaced = order.replace.as_deref().map(|name| self.find(Some(name)));
        let question = Question {
            source: order.source.clone(),
            fresh,
            asked: order.settings.clone(),
            companions: order.companions.clone(),
            remember: order.remember,
            // A request that is repeated finds the model that it replaced gone.
            replace: replaced.and_then(Result::ok).map(|model| model.origin.clone()),
            flags: self.flags.clone(),
            flags_for: self.first.get().map(|(_, origin)| origin.clone()),
            residents: self.residents(),
        };
        self.planner.ask(&Command::Judge(Box::new(question)), self.offline && !order.is_first).await
    }

    /// The other models that a verdict unloads.
    fn leaving(&self, verdict: &Verdict) -> Vec<Arc<Model>> {
        let origins = verdict.evicts.iter().filter(|_| verdict.action != Action::Refused);
        origins.filter_map(|origin| self.by_origin(origin)).collect()
    }

    async fn carry_out(self: &Arc<Self>, order: &Order, load: &Load) -> Result<Outcome> {
        for may_fetch in [true, false] {
            load.enter("waiting");
            let turn = load.unless_cancelled(async { Ok(self.turn.lock().await) }).await?;
            load.enter("planning");
            let verdict = load.unless_cancelled(self.judge(order, true)).await;
            self.planner.dismiss().await;
            let verdict = verdict?;
            match verdict.files.clone() {
                _ if verdict.action == Action::Refused => {
                    return Err(verdict.obstacle.unwrap_or_else(|| Error::refused(verdict.plan)));
                }
                Ok(files) => return self.apply(order, load, verdict, files).await,
                // Other loads need not wait for a download. The verdict is made again after it.
                Err(missing) if may_fetch => {
                    drop(turn);
                    let link = Link::start(self.offline && !order.is_first, None)?;
                    let fetched = load.ask::<()>(&link, &Command::Fetch(missing)).await;
                    link.stop().await;
                    fetched?;
                }
                Err(_) => {}
            }
        }
        Err(Kind::Failed.because("the model changed while it was fetched; try again"))
    }

    async fn apply(
        self: &Arc<Self>,
        order: &Order,
        load: &Load,
        verdict: Verdict,
        files: Located,
    ) -> Result<Outcome> {
        let (own, leaving) = (self.by_origin(&verdict.origin), self.leaving(&verdict));
        let mut stopped = leaving.clone();
        stopped.extend(own.clone().filter(|_| verdict.action == Action::Loaded));
        load.enter("draining");
        futures_util::future::join_all(stopped.iter().map(|model| self.drain_for(load, model))).await;

        let meter = own.as_ref().map_or_else(Arc::default, |own| own.meter.clone());
        let changed = match (verdict.action, &own) {
            (Action::Unchanged, Some(own)) => {
                let facts = own.facts();
                Ok((None, Loaded { plan: facts.plan.clone(), allocated: facts.allocated.clone() }))
            }
            (Action::Adjusted, Some(own)) => self
                .adjust(
                    load,
                    own,
                    &Command::Adjust(files.clone(), verdict.bounded.clone().into()),
                    &mut stopped,
                )
                .await
                .map(|loaded| (None, loaded)),
            _ => {
                start(load, &files, &verdict.bounded, &meter).await.map(|(link, loaded)| (Some(link), loaded))
            }
        };
        let (link, Loaded { mut plan, allocated }) = match changed {
            Ok(changed) => changed,
            Err(error) => return Err(self.roll_back(load, &stopped, error).await),
        };

        let evicted = leaving.iter().map(|model| model.name()).collect();
        leaving.iter().for_each(|model| self.remove(model, &format!("was unloaded for {:?}", order.name)));
        plan.note(verdict.notes.into_iter().chain(remember(verdict.memory).await));
        let before = own.as_ref().map(|own| own.facts().clone());
        let mut names = before.as_ref().map_or_else(Vec::new, |before| before.names.clone());
        names.extend((!names.contains(&order.name)).then(|| order.name.clone()));
        let restarts = before.as_ref().map_or(0, |before| before.restarts);
        let kept = before.filter(|_| verdict.action == Action::Unchanged);
        let bounded = kept.map_or(verdict.bounded, |kept| kept.bounded);
        let (requested, settings) = (order.settings.clone(), verdict.settings);
        let facts =
            Facts { names, files, requested, settings, bounded, plan: plan.clone(), allocated, restarts };
        let model = own.unwrap_or_else(|| {
            let model = Model::new(verdict.origin.clone(), facts.clone(), meter);
            lock(&self.loaded).push(model.clone());
            model
        });
        *model.facts() = facts;
        link.into_iter().for_each(|link| self.attach(&model, link, Duration::ZERO));
        if order.is_first {
            self.first.get_or_init(|| (order.source.clone(), verdict.origin));
        }
        if verdict.action != Action::Unchanged {
            announce(&order.name, verdict.action, &plan);
        }
        Ok(Outcome { action: verdict.action, plan, evicted, obstacle: None })
    }

    /// A load that is cancelled meanwhile still lets running requests finish.
    async fn drain_for(&self, load: &Load, model: &Model) {
        if !*load.cancelled.borrow() {
            model.stop(self.drain).await;
        }
    }

    /// Running requests go on. If the worker is spoiled, the model is added to those that are `stopped`.
    async fn adjust(
        &self,
        load: &Load,
        model: &Arc<Model>,
        command: &Command,
        stopped: &mut Vec<Arc<Model>>,
    ) -> Result<Loaded> {
        load.unless_cancelled(async { Ok(()) }).await?;
        let link =
            model.link().ok_or_else(|| Kind::Unavailable.because("the model's worker has just stopped"))?;
        load.enter("adjusting");
        let outcome = load.ask(&link, command).await;
        if outcome.as_ref().is_err_and(|error| error.kind != Kind::Refused) {
            model.stop(Duration::ZERO).await;
            stopped.push(model.clone());
        }
        outcome
    }

    async fn roll_back(self: &Arc<Self>, load: &Load, stopped: &[Arc<Model>], mut error: Error) -> Error {
        load.enter("restoring");
        for model in stopped.iter().filter(|model| model.link().is_none() && self.has(model)) {
            error = match self.revive(model, Duration::ZERO).await {
                Ok(()) => error.and(format_args!("{:?} is back as it was", model.name())),
                Err(cause) => {
                    self.keep_trying(model.clone(), Duration::from_secs(1));
                    error.and(format_args!("{:?} is not back yet: {cause}", model.name()))
                }
            };
        }
        error
    }
}

async fn start(
    load: &Load,
    files: &Located,
    settings: &Settings,
    meter: &Arc<Meter>,
) -> Result<(Arc<Link>, Loaded)> {
    load.enter("loading");
    let link = Link::start(true, Some(meter.clone()))?;
    let command = Command::Load { files: files.clone(), choices: vec![settings.clone()], like: None };
    match load.ask(&link, &command).await {
        Ok(loaded) => Ok((link, loaded)),
        Err(error) => {
            link.stop().await;
            Err(error)
        }
    }
}

/// Returns a note if the settings cannot be kept.
async fn remember((key, settings): (String, Settings)) -> Option<String> {
    let store = Remembered::at_home()?;
    let note = move || {
        let fault = store.put(&key, &settings).err()?;
        Some(format!("the settings are not remembered in {}: {fault}", store.path.display()))
    };
    tokio::task::spawn_blocking(note).await.ok()?
}

fn announce(name: &str, action: Action, plan: &Plan) {
    let verb = if action == Action::Adjusted { "adjusted" } else { "loaded" };
    let totals: Vec<String> =
        plan.totals().map(|(id, bytes)| format!("{id} {}", plimsoll_placement::Bytes(bytes))).collect();
    log(format_args!("{name:?} is {verb}: context {}, {}", plan.context(), totals.join(", ")));
    plan.notes().for_each(|note| log(format_args!("note: {note}")));
}
