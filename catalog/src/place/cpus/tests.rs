use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::tests::seeded;

fn list(text: &str) -> CpuList {
    text.parse().unwrap()
}

/// A layout with one NUMA node on each socket. Each core's threads are `threads(core)`, and
/// `cached` cores share a level 3 cache.
fn layout(
    sockets: usize,
    cores: u32,
    cached: usize,
    threads: impl Fn(u32) -> CpuList,
) -> CpuLayout {
    let cores = (0..cores).map(threads).collect_vec();
    let packages = cores
        .chunks(cores.len() / sockets)
        .map(CpuList::union)
        .collect_vec();
    let caches = cores.chunks(cached).map(CpuList::union).collect_vec();
    CpuLayout::new(cores, [&packages, &packages, &caches, &[]], &[0, 8, 16, 24])
}

/// Two POWER9 sockets, on each of which the first two cores are kept for the system.
fn lassen() -> CpuLayout {
    layout(2, 44, 2, |core| (core * 4..core * 4 + 4).collect())
}

const LASSEN_JOB: &str = "8-87,96-175";
const LASSEN_SOCKETS: [&str; 2] = ["0-87", "88-175"];

/// The CPUs of each rank, given those near its devices. An empty list there means no device.
fn plan(layout: &CpuLayout, allowed: &str, near: &[&str]) -> Vec<String> {
    let mut sites = Vec::new();
    for near in near {
        let near = if near.is_empty() {
            None
        } else {
            Some(list(near))
        };
        sites.push(RankSite::new(list(allowed), near));
    }
    plan_cores(layout, &sites)
        .iter()
        .map(|binding| binding.cpus.to_string())
        .collect()
}

/// The cores are those of mpibind's expected maps. `docs/launchers.md` explains where the threads
/// differ.
#[test]
fn lassen_is_divided_as_mpibind_divides_it() {
    let [first, second] = LASSEN_SOCKETS;
    let each_core = (8..88)
        .chain(96..176)
        .step_by(4)
        .map(|cpu| format!("{cpu}-{}", cpu + 3))
        .collect_vec();
    assert_eq!(
        plan(&lassen(), LASSEN_JOB, &[[first; 20], [second; 20]].concat()),
        each_core
    );
    assert_eq!(plan(&lassen(), LASSEN_JOB, &["0-175"]), [LASSEN_JOB]);
    assert_eq!(
        plan(&lassen(), LASSEN_JOB, &[first, second]),
        ["8-87", "96-175"]
    );
    assert_eq!(plan(&lassen(), "8-11", &[first; 4]), ["8", "9", "10", "11"]);
    assert_eq!(plan(&lassen(), "8-87", &[first; 2]), ["8-47", "48-87"]);
    assert_eq!(plan(&lassen(), "8", &[first; 8]), ["8"; 8]);
}

#[test]
fn quartz_is_divided_as_mpibind_divides_it() {
    let quartz = layout(2, 36, 18, |core| CpuList::from_iter([core]));
    assert_eq!(
        plan(&quartz, "0-35", &[""; 36]),
        (0..36).map(|cpu| cpu.to_string()).collect_vec()
    );
    assert_eq!(plan(&quartz, "0-35", &[""]), ["0-35"]);
    assert_eq!(plan(&quartz, "0-35", &[""; 2]), ["0-17", "18-35"]);
    assert_eq!(plan(&quartz, "0-17", &[""; 2]), ["0-8", "9-17"]);
    assert_eq!(plan(&quartz, "0", &[""]), ["0"]);
    assert_eq!(plan(&quartz, "0", &[""; 8]), ["0"; 8]);
}

#[test]
fn no_cache_is_split_unless_a_rank_would_starve() {
    let epyc = layout(1, 24, 8, |core| CpuList::from_iter([core]));
    assert_eq!(plan(&epyc, "0-23", &[""; 2]), ["0-15", "16-23"]);
    assert_eq!(
        plan(&epyc, "0-23", &[""; 4]),
        ["0-3", "4-7", "8-15", "16-23"]
    );
    assert_eq!(plan(&epyc, "7-15", &[""; 2]), ["7-11", "12-15"]);
}

#[test]
fn a_rank_that_cannot_be_local_takes_what_the_local_ones_leave() {
    let [first, second] = LASSEN_SOCKETS;
    let sites = [second, first].map(|near| RankSite::new(list("8-23"), Some(list(near))));
    let facts = plan_cores(&lassen(), &sites)
        .into_iter()
        .map(|rank| (rank.cores, rank.is_remote, rank.numa_nodes));
    assert_eq!(
        facts.collect_vec(),
        [(2, true, vec![0]), (2, false, vec![0])]
    );
}

/// The CPUs that a device may be near: each of four sockets, and each half of the node.
const HOMES: [&str; 6] = [
    "0-7,32-39",
    "8-15,40-47",
    "16-23,48-55",
    "24-31,56-63",
    "0-15,32-47",
    "16-31,48-63",
];

fn count_cores(layout: &CpuLayout, cpus: &CpuList) -> usize {
    layout
        .cores
        .iter()
        .filter(|core| core.threads.intersects(cpus))
        .count()
}

fn is_within(inner: &CpuList, outer: &CpuList) -> bool {
    inner.intersection(outer) == *inner
}

/// Whether a home has an allowed core for each rank whose devices are within it.
fn has_room(layout: &CpuLayout, sites: &[RankSite], allowed: &CpuList, home: &CpuList) -> bool {
    let ranks = sites
        .iter()
        .filter_map(|site| site.near.as_ref())
        .filter(|near| is_within(near, home))
        .count();
    ranks <= count_cores(layout, &allowed.intersection(home))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), ..seeded() })]

    #[test]
    fn ranks_are_apart_and_local_wherever_that_is_possible(
        allowed in prop::collection::btree_set(0..64_u32, 1..64),
        homes in prop::collection::vec(0..7_usize, 1..24),
        cached in 1..9_usize,
    ) {
        let layout = layout(4, 32, cached, |core| CpuList::from_iter([core, core + 32]));
        let allowed = CpuList::from_iter(allowed);
        let mut sites = Vec::new();
        for home in homes {
            let near = HOMES.get(home).map(|near| list(near));
            sites.push(RankSite::new(allowed.clone(), near));
        }

        let plan = plan_cores(&layout, &sites);
        prop_assert_eq!(&plan, &plan_cores(&layout, &sites));
        for rank in &plan {
            prop_assert!(!rank.cpus.is_empty() && is_within(&rank.cpus, &allowed));
        }

        if sites.len() <= allowed.len() as usize {
            for (a, b) in plan.iter().tuple_combinations() {
                prop_assert!(!a.cpus.intersects(&b.cpus));
            }
        }

        if sites.len() <= count_cores(&layout, &allowed) {
            prop_assert!(plan.iter().all(|rank| !rank.is_crowded));
            // The homes nest, so all ranks can be local exactly if every home has room.
            let all_have_room =
                HOMES.iter().all(|home| has_room(&layout, &sites, &allowed, &list(home)));
            prop_assert_eq!(all_have_room, plan.iter().all(|rank| !rank.is_remote));
        }
    }
}
