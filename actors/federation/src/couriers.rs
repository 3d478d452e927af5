//! Carries the letters between this site's scheduler and one other's. Both keep count, so a courier needs no memory.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use muster_schemas::{
    api::federation::{Collect, Deliver},
    federation::Post,
    ids::Name,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

use crate::{
    office::{Office, Task},
    wire::Body,
};

/// The posts that may be on their way at once, so that a letter does not wait a round trip for the one before it.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 8 << 20;
const FIRST_REPEAT: Duration = Duration::from_secs(1);
const SLOWEST_REPEAT: Duration = Duration::from_secs(16);
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Courier {
    arrivals: mpsc::Sender<Post>,
    taken: watch::Sender<u64>,
    _tasks: [Task; 2],
}

impl Courier {
    pub fn start(office: &Rc<Office>, site: &Name) -> Self {
        let ((arrivals, arrived), (taken, counts)) = (mpsc::channel(WINDOW), watch::channel(0));
        let fetching = actix::spawn(office.clone().send_posts(site.clone(), counts));
        let delivering = actix::spawn(office.clone().deliver_posts(site.clone(), arrived));
        Self { arrivals, taken, _tasks: [fetching, delivering].map(Task) }
    }

    pub fn bring(&self, post: Post) {
        let _ = self.arrivals.try_send(post);
    }

    pub fn note_taken(&self, count: u64) {
        self.taken.send_if_modified(|known| count > std::mem::replace(known, count.max(*known)));
    }
}

impl Office {
    async fn deliver_posts(self: Rc<Self>, site: Name, mut arrived: mpsc::Receiver<Post>) {
        while let Some(post) = arrived.recv().await {
            let (of, call) = (post.between.0, Deliver { site: site.clone(), post });
            if let Ok(count) = self.bus.call_as(self.uid, &call, SCHEDULER_PATIENCE).await {
                self.send(&site, Body::Taken { of, count });
            }
        }
    }

    async fn send_posts(self: Rc<Self>, site: Name, mut taken: watch::Receiver<u64>) {
        // For each post on its way: how many letters there are up to its end, and its size.
        let mut on_the_way: VecDeque<(u64, usize)> = VecDeque::new();
        let (mut waiting_since, mut patience, mut complaint) = (Instant::now(), FIRST_REPEAT, None);
        loop {
            let (acknowledged, is_up) = (*taken.borrow_and_update(), self.is_up(&site));
            while on_the_way.pop_front_if(|(end, _)| *end <= acknowledged || !is_up).is_some() {
                (waiting_since, patience) = (Instant::now(), FIRST_REPEAT);
            }
            let bytes: usize = on_the_way.iter().map(|(_, bytes)| bytes).sum();
            let may_send = is_up && on_the_way.len() < WINDOW && bytes < WINDOW_BYTES;
            let call =
                Collect { site: site.clone(), after: on_the_way.back().map_or(0, |(end, _)| *end), acknowledged };
            tokio::select! {
                biased;
                answer = self.bus.ask(self.uid, &call, SCHEDULER_PATIENCE), if may_send => match answer {
                    Some(Ok(post)) => {
                        waiting_since = if on_the_way.is_empty() { Instant::now() } else { waiting_since };
                        let bytes = post.blobs.iter().map(|blob| blob.len()).sum();
                        on_the_way.push_back((post.after + post.letters.len() as u64, bytes));
                        self.send(&site, Body::Post(post));
                    }
                    Some(Err(refusal)) => {
                        if complaint.replace(refusal.clone()).as_ref() != Some(&refusal) {
                            warn!("cannot write to {site}: {refusal}");
                        }
                        sleep(PAUSE).await;
                    }
                    None => {}
                },
                _ = taken.changed() => {}
                () = sleep_until(waiting_since + patience), if !on_the_way.is_empty() => {
                    on_the_way.clear();
                    patience = SLOWEST_REPEAT.min(2 * patience);
                }
                () = sleep(PAUSE), if !may_send => {}
            }
        }
    }
}
