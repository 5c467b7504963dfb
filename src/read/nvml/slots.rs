//! Which entries of NVML's list to ask, and when. This outlives workers, so that a card that hangs or crashes one is not
//! allowed to take the other cards down with the next.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::model::{Answer, Gap, Identity, Slot};

/// Retries at once, then after waits that double from half a second to eight.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    until: Option<Instant>,
}

impl Backoff {
    pub fn fail(&mut self) {
        let wait = Duration::from_millis(250 << self.failures.min(5));
        self.until = (self.failures > 0).then(|| Instant::now() + wait);
        self.failures = self.failures.saturating_add(1);
    }

    pub fn is_over(&self) -> bool {
        self.until.is_none_or(|until| Instant::now() >= until)
    }
}

#[derive(Default)]
struct State {
    identity: Option<Arc<Identity>>,
    /// Of this sample.
    answer: Option<Answer>,
    call: Option<Call>,
    /// When the first of its unanswered calls was made, by whichever worker.
    silent_since: Option<Instant>,
    /// It was being read when a worker died, so it is read after the others, alone.
    suspect: bool,
    retry: Backoff,
}

/// A request that the present worker has not answered.
#[derive(Clone, Copy)]
struct Call {
    made: Instant,
    /// Otherwise the answer will be too old to use.
    in_this_sample: bool,
}

#[derive(Default)]
pub struct Slots {
    states: Vec<State>,
    next_suspect_at: Option<Instant>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self {
            states: (0..count).map(|_| State::default()).collect(),
            next_suspect_at: None,
        }
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }

    pub fn begin_sample(&mut self) {
        for state in &mut self.states {
            state.answer = None;
            state
                .call
                .iter_mut()
                .for_each(|call| call.in_this_sample = false);
        }
    }

    /// `stuck` are the cards in which a dead worker still sleeps: asking them would strand the next worker too.
    pub fn wanted(&self, stuck: &[usize]) -> Vec<usize> {
        let is_wanted =
            |state: &State| state.answer.is_none() && state.call.is_none() && state.retry.is_over();
        (0..self.len())
            .filter(|index| is_wanted(&self.states[*index]) && !stuck.contains(index))
            .collect()
    }

    /// Marks and gives the cards to ask now.
    pub fn next_batch(&mut self, stuck: &[usize], deadline: Instant) -> Vec<usize> {
        let now = Instant::now();
        let (suspects, mut batch): (Vec<_>, Vec<_>) = self
            .wanted(stuck)
            .into_iter()
            .partition(|i| self.states[*i].suspect);
        let undisturbed =
            self.calls().next().is_none() || self.next_suspect_at.is_none_or(|at| now >= at);
        if batch.is_empty() && undisturbed {
            // A known culprit goes last, or it could use up every sample before the others are cleared.
            batch.extend(
                suspects
                    .iter()
                    .min_by_key(|index| self.states[**index].retry.failures),
            );
        }
        for index in &batch {
            self.states[*index].call = Some(Call {
                made: now,
                in_this_sample: true,
            });
            self.states[*index].silent_since.get_or_insert(now);
        }
        if !batch.is_empty() {
            // A card that hangs must not use up the time of the suspects behind it.
            let share = deadline.saturating_duration_since(now) / (suspects.len() as u32 + 1);
            self.next_suspect_at = Some(now + share.min(Duration::from_secs(1)));
        }
        batch
    }

    fn calls(&self) -> impl Iterator<Item = Call> {
        self.states
            .iter()
            .filter_map(|state| state.call)
            .filter(|call| call.in_this_sample)
    }

    /// Until when there is something to wait for.
    pub fn busy_until(&self, stuck: &[usize], hang_after: Duration) -> Option<Instant> {
        if !self.wanted(stuck).is_empty() {
            return self.next_suspect_at;
        }
        self.calls()
            .map(|call| call.made + hang_after)
            .max()
            .filter(|until| *until > Instant::now())
    }

    /// Until when the open calls deserve to run before their worker is stopped. Only a call that itself lasts
    /// `hang_after` shows a card to hang; one that is known to hang gets `second_chance`.
    pub fn open_until(&self, hang_after: Duration, second_chance: Duration) -> Option<Instant> {
        let end = |state: &State| {
            let made = state.call?.made;
            let is_hung = state
                .silent_since
                .is_some_and(|since| made >= since + hang_after);
            Some(made + if is_hung { second_chance } else { hang_after })
        };
        self.states
            .iter()
            .filter_map(end)
            .max()
            .filter(|until| *until > Instant::now())
    }

    pub fn identify(&mut self, index: usize, identity: Identity) {
        for state in &mut self.states {
            state
                .identity
                .take_if(|other| other.is_same_card(&identity));
        }
        if let Some(state) = self.states.get_mut(index) {
            state.identity = Some(Arc::new(identity));
        }
    }

    pub fn answer(&mut self, index: usize, answer: Answer) {
        if let Some(state) = self.states.get_mut(index) {
            let answer = state
                .call
                .is_some_and(|call| call.in_this_sample)
                .then_some(answer);
            *state = State {
                identity: state.identity.take(),
                answer,
                ..State::default()
            };
        }
    }

    /// The latest calls that a crash cut short make their cards suspects; one that was a suspect already sits this sample
    /// out. Earlier calls that are still open are more likely to hang.
    pub fn blame(&mut self) {
        let Some(latest) = self.calls().map(|call| call.made).max() else {
            return;
        };
        for state in self
            .states
            .iter_mut()
            .filter(|state| state.call.is_some_and(|call| call.made == latest))
        {
            if state.suspect {
                state.answer = Some(Answer::Refused(Gap::Failed(
                    "reading it crashed the library".into(),
                )));
                state.retry.fail();
            }
            (state.suspect, state.call, state.silent_since) = (true, None, None);
        }
    }

    /// Forgets this sample's calls, which ended with their session and through no fault of their cards.
    pub fn excuse(&mut self) {
        for state in &mut self.states {
            if let Some(call) = state.call.take_if(|call| call.in_this_sample) {
                state.silent_since.take_if(|since| *since == call.made);
            }
        }
    }

    /// Gives the cards that the departing worker is still inside.
    pub fn abandon_calls(&mut self) -> Vec<usize> {
        let abandon = |(index, state): (usize, &mut State)| {
            state.call.take()?;
            state.retry.fail();
            Some(index)
        };
        self.states
            .iter_mut()
            .enumerate()
            .filter_map(abandon)
            .collect()
    }

    pub fn view(&self) -> Vec<Slot> {
        let slot = |state: &State| {
            let silent = || {
                Answer::Silent(
                    state
                        .silent_since
                        .map_or(Duration::ZERO, |since| since.elapsed()),
                )
            };
            Slot {
                identity: state.identity.clone(),
                answer: state.answer.clone().unwrap_or_else(silent),
            }
        };
        self.states.iter().map(slot).collect()
    }
}
