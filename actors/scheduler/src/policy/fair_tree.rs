//! Fair Tree: of two accounts, all the users of the one that has had less of its share rank above those of the other.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use muster_schemas::{
    accounts::{Key, ROOT, Shares},
    api::policy::ShareRow,
    quota::BILLING,
};

use super::View;
use crate::state::Payer;

struct Tree {
    rows: Vec<ShareRow>,
    /// Those that compete beneath each row. The children of an account that has no shares of its own are its parent's.
    rivals: Vec<Vec<usize>>,
}

/// Every association's standing, each before those beneath it.
pub fn standings(View { state, now, .. }: View) -> Vec<ShareRow> {
    let accounts = &state.accounts;
    let mut usage = HashMap::<&Key, f64>::new();
    for (payer, book) in &state.usage.books {
        let Payer::User(key) = payer else { continue };
        let own = accounts.find(&key.account, &key.user, &key.partition).unwrap_or(key);
        accounts.chain(own).for_each(|(key, _)| *usage.entry(key).or_default() += book.used(BILLING, now));
    }

    let (mut tree, top) = (Tree { rows: Vec::new(), rivals: Vec::new() }, Key::new(ROOT, "", ""));
    // For each level above a row, the row among whose children it competes.
    let mut lineage = Vec::<Option<usize>>::new();
    for (key, depth) in accounts.tree() {
        lineage.truncate(depth);
        let above = lineage.last().copied().flatten();
        let (association, place) = (&accounts.associations[key], tree.rows.len());
        let (id, shares, raw_usage) = (association.id, association.shares, usage.get(key).copied().unwrap_or(0.0));
        let normal_usage = ratio(raw_usage, usage.get(&top).copied().unwrap_or(0.0));
        tree.rows.push(ShareRow {
            key: key.clone(),
            parent: if key.user.is_empty() { &accounts.accounts[&key.account].parent } else { &key.account }.clone(),
            id,
            depth,
            shares,
            raw_usage,
            normal_usage,
            ..ShareRow::default()
        });
        tree.rivals.push(Vec::new());
        let is_transparent = key.user.is_empty() && shares == Shares::Parent && above.is_some();
        above.filter(|_| !is_transparent).into_iter().for_each(|above| tree.rivals[above].push(place));
        lineage.push(if is_transparent { above } else { Some(place) });
    }
    tree.rows[0].effective_usage = 1.0;
    (0..tree.rows.len()).for_each(|above| tree.compare_rivals(above));
    let users = tree.rows.iter().filter(|row| !row.key.user.is_empty()).count();
    tree.rank(tree.rivals[0].clone(), &mut Ranks { users, ranked: 0, current: users }, false);
    tree.rows
}

pub fn factors(view: View) -> BTreeMap<Key, f64> {
    standings(view).into_iter().filter_map(|row| Some((row.key, row.fair_share?))).collect()
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

struct Ranks {
    users: usize,
    ranked: usize,
    current: usize,
}

impl Tree {
    fn compare_rivals(&mut self, above: usize) {
        let own = |row: &ShareRow| if let Shares::Own(shares) = row.shares { f64::from(shares) } else { 0.0 };
        let (all_shares, parent) =
            (self.rivals[above].iter().map(|place| own(&self.rows[*place])).sum(), self.rows[above].clone());
        for place in &self.rivals[above] {
            let row = &mut self.rows[*place];
            row.normal_shares =
                if row.shares == Shares::Parent { parent.normal_shares } else { ratio(own(row), all_shares) };
            row.effective_usage = ratio(row.raw_usage, parent.raw_usage);
            row.level = match row.shares {
                Shares::Parent => f64::INFINITY,
                Shares::Own(0) => 0.0,
                Shares::Own(_) => row.normal_shares / row.effective_usage,
            };
        }
    }

    /// Those that are level share a rank: users with each other and with an account's best, and accounts by merging.
    fn rank(&mut self, mut rivals: Vec<usize>, ranks: &mut Ranks, mut is_tied: bool) {
        rivals.sort_by(|left, right| self.rows[*right].level.total_cmp(&self.rows[*left].level));
        let groups = rivals
            .chunk_by(|left, right| self.rows[*left].level == self.rows[*right].level)
            .map(<[_]>::to_vec)
            .collect_vec();
        for group in groups {
            let (accounts, users): (Vec<_>, Vec<_>) =
                group.into_iter().partition(|place| self.rows[*place].key.user.is_empty());
            for user in users {
                ranks.current = if is_tied { ranks.current } else { ranks.users - ranks.ranked };
                self.rows[user].fair_share = Some(ranks.current as f64 / ranks.users as f64);
                (ranks.ranked, is_tied) = (ranks.ranked + 1, true);
            }
            self.rank(accounts.iter().flat_map(|account| self.rivals[*account].clone()).collect(), ranks, is_tied);
            is_tied = false;
        }
    }
}
