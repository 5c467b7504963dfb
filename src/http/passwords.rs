//! Basic auth. bcrypt is slow by design, so wrong passwords get one thread, a fair queue, and no way to delay a right one
//! that has been seen before.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use axum::http::{HeaderMap, header};
use base64::{Engine, engine::general_purpose::STANDARD};
use ring::digest::{SHA256, digest};
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

/// Each entry is a right password, so only many changes of the file can reach this.
const MAX_REMEMBERED: usize = 1024;
const REFUSAL_DELAY: Duration = Duration::from_millis(100);

/// Those who wait together: one address, trying one user. Unknown users are one group.
type Group = (IpAddr, Option<String>);

#[derive(Default)]
pub struct Passwords {
    /// Digests of a hash and a password that matched it, newest last.
    accepted: Mutex<Vec<Vec<u8>>>,
    queues: Mutex<BTreeMap<Group, Weak<Mutex<()>>>>,
    hasher: Arc<Mutex<()>>,
}

fn credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .trim()
        .split_once(' ')?;
    let mut pair = STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let password = pair.split_off(pair.iter().position(|byte| *byte == b':')? + 1);
    pair.pop();
    Some((String::from_utf8(pair).ok()?, password))
}

impl Passwords {
    pub async fn check(
        &self,
        users: &BTreeMap<String, String>,
        address: IpAddr,
        headers: &HeaderMap,
    ) -> bool {
        let Some((user, password)) = credentials(headers) else {
            return false;
        };
        let is_user = users.contains_key(&user);
        // An unknown user costs a hash too, or the time of one request would tell who exists.
        let Some(hash) = users.get(&user).or(users.values().next()).cloned() else {
            return false;
        };
        let proof = digest(&SHA256, &[hash.as_bytes(), &password].concat())
            .as_ref()
            .to_vec();
        let is_remembered = async || is_user && self.accepted.lock().await.contains(&proof);
        if is_remembered().await {
            return true;
        }
        let queue = self.queue((address, is_user.then_some(user))).await;
        let turn = queue.lock().await;
        if is_remembered().await {
            return true;
        }
        let hasher = self.hasher.clone().lock_owned().await;
        let verify = move || {
            let _held = hasher;
            bcrypt::verify(password, &hash).unwrap_or(false)
        };
        if !(spawn_blocking(verify).await.unwrap_or(false) && is_user) {
            drop(turn);
            sleep(REFUSAL_DELAY).await;
            return false;
        }
        let mut accepted = self.accepted.lock().await;
        if accepted.len() == MAX_REMEMBERED {
            accepted.remove(0);
        }
        accepted.push(proof);
        true
    }

    /// Only the head of each group's queue waits for the hasher.
    async fn queue(&self, group: Group) -> Arc<Mutex<()>> {
        let mut queues = self.queues.lock().await;
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues
            .get(&group)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        queues.insert(group, Arc::downgrade(&queue));
        queue
    }
}
