//! Joining, rebalancing and leaving.

use super::*;

fn pair() -> [Client; 2] {
    ["ann", "bob"].map(Client::named)
}

#[test]
fn consumers_started_together_share_one_rebalance() {
    let mut story = story();
    let [mut ann, mut bob] = pair();
    let first = story.join(&ann);
    story.wait(INITIAL_DELAY - SECOND);
    let second = story.join(&bob);
    story.wait(INITIAL_DELAY);
    assert_eq!(first.poll(), None);

    story.wait(SECOND);
    let (leader, follower) = (ann.accept(&first), bob.accept(&second));
    assert_eq!((leader.generation, leader.members.len()), (Generation(1), 2));
    assert_eq!((follower.leader, follower.members.len()), (ann.id(), 0));
}

#[test]
fn new_members_delay_the_first_generation_only_up_to_the_rebalance_timeout() {
    let mut story = story();
    let first = story.join(&Client::named("ann"));
    for _ in 0..REBALANCE_TIMEOUT.as_secs() {
        assert_eq!(first.poll(), None);
        story.join(&Client::named("another"));
        story.wait(SECOND);
    }
    assert!(first.get().is_ok());
}

#[test]
fn nobody_sees_an_assignment_before_it_is_stored() {
    let mut story = story();
    let all @ [ann, bob] = &story.gather(pair());
    story.stalled = true;
    let answers = [story.sync(bob, &[]), story.sync(ann, all)];
    assert_eq!(answers.each_ref().map(Answer::poll), [None, None]);

    story.finish_write(Ok(()));
    assert_eq!(answers.map(|answer| answer.get().unwrap()), ["bob", "ann"]);
    assert_eq!(story.sync(bob, &[]).get().unwrap(), "bob");
    assert_eq!(story.state(), ("Stable", 2));
}

#[test]
fn an_assignment_that_cannot_be_stored_is_made_again() {
    let mut story = story();
    let all @ [ann, _] = &story.gather(pair());
    story.stalled = true;
    let answer = story.sync(ann, all);
    story.finish_write(Err(NotEnoughReplicas));
    assert_eq!(answer.get(), Err(CoordinatorNotAvailable));
    assert_eq!(story.state(), ("PreparingRebalance", 2));
}

#[test]
fn an_assignment_stored_too_late_does_not_end_the_next_rebalance() {
    let mut story = story();
    let all @ [ann, bob] = &story.gather(pair());
    story.stalled = true;
    let answer = story.sync(ann, all);
    story.leave(bob).unwrap();
    assert_eq!(answer.get(), Err(RebalanceInProgress));
    story.join(ann).get().unwrap();

    story.finish_write(Ok(()));
    assert_eq!(story.state(), ("CompletingRebalance", 1));
}

#[test]
fn a_new_member_makes_the_others_join_again() {
    let mut story = story();
    let [mut ann] = story.stable([Client::named("ann")]);
    let new_member = story.join(&Client::named("bob"));
    assert_eq!(story.heartbeat(&ann), Err(RebalanceInProgress));
    assert_eq!(story.commit(&ann, "orders", 5), Ok(()));

    let joined = ann.accept(&story.join(&ann));
    assert_eq!((joined.generation, joined.members.len()), (Generation(2), 2));
    assert!(new_member.get().is_ok());
    assert_eq!(story.commit(&ann, "orders", 6), Err(RebalanceInProgress));
}

#[test]
fn a_follower_that_repeats_its_join_disturbs_nobody_but_a_leader_does() {
    let mut story = story();
    let [ann, mut bob] = story.stable(pair());
    assert_eq!(bob.accept(&story.join(&bob)).generation, Generation(1));
    assert_eq!(story.state(), ("Stable", 2));

    story.join(&ann);
    assert_eq!(story.state(), ("PreparingRebalance", 2));
}

#[test]
fn a_join_that_is_sent_again_releases_the_first() {
    let mut story = story();
    let [ann, _] = story.stable(pair());
    let (first, second) = (story.join(&ann), story.join(&ann));
    assert_eq!((first.poll(), second.poll()), (Some(Err(RebalanceInProgress)), None));
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_know() {
    let mut story = story();
    let offer = |protocols| Client::named("any").offering(protocols, "orders");
    let [mut leader, ..] = story.gather([
        offer(&["sticky", "range", "range", "roundrobin"]),
        offer(&["sticky", "roundrobin", "range"]),
        offer(&["roundrobin", "range"]),
    ]);
    assert_eq!(leader.accept(&story.join(&leader)).protocol.name, "roundrobin");
    assert_eq!(story.join(&offer(&["sticky"])).get(), Err(InconsistentGroupProtocol));

    let mut worker = offer(&["range"]);
    worker.join.protocol_type = "connect".to_owned();
    assert_eq!(story.join(&worker).get(), Err(InconsistentGroupProtocol));
}

#[test]
fn stale_callers_are_refused_and_change_nothing() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    let old = Client { generation: Generation(0), ..ann.clone() };
    let mut ghost = ann.clone();
    ghost.join.identity.member = MemberId::new("ghost");
    for (client, error) in [(&old, IllegalGeneration), (&ghost, UnknownMemberId)] {
        assert_eq!(story.heartbeat(client), Err(error));
        assert_eq!(story.sync(client, &[]).get(), Err(error));
        assert_eq!(story.commit(client, "orders", 1), Err(error));
    }
    assert_eq!(story.join(&ghost).get(), Err(UnknownMemberId));
    assert_eq!(story.leave(&ghost), Err(UnknownMemberId));
    let mut hasty = Client::named("hasty");
    hasty.join.profile.session_timeout_ms = 1;
    assert_eq!(story.join(&hasty).get(), Err(InvalidSessionTimeout));

    assert_eq!((story.state(), story.log.len()), (("Stable", 1), 1));
}

#[test]
fn a_silent_member_is_removed_and_the_last_one_leaves_the_group_empty() {
    let mut story = story();
    let [ann, bob] = story.stable(pair());
    story.commit(&ann, "orders", 1).unwrap();
    story.live(SESSION, &[&ann]);
    assert_eq!(story.heartbeat(&bob), Err(UnknownMemberId));
    assert_eq!(story.heartbeat(&ann), Err(RebalanceInProgress));

    story.leave(&ann).unwrap();
    story.fail_over();
    assert_eq!(story.state(), ("Empty", 0));
}

#[test]
fn a_member_that_lives_but_does_not_join_again_is_left_behind() {
    let mut story = story();
    let [ann, bob] = story.stable(pair());
    let mut bob = bob.offering(&["range"], "refunds");
    let answer = story.join(&bob);
    story.live(REBALANCE_TIMEOUT, &[&ann]);

    let joined = bob.accept(&answer);
    assert_eq!((joined.leader, joined.members.len()), (bob.id(), 1));
}

#[test]
fn a_pending_member_holds_up_a_rebalance_only_for_a_session() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    let mut bob = Client::named("bob");
    bob.join.needs_member_id = true;
    let Ok(JoinResult::MemberIdRequired(id)) = story.join(&bob).get() else { panic!() };
    assert_eq!(story.state(), ("Stable", 1));

    let answer = story.join(&ann);
    assert_eq!(answer.poll(), None);
    story.wait(SESSION);
    assert!(answer.get().is_ok());
    bob.join.identity.member = id;
    assert_eq!(story.join(&bob).get(), Err(UnknownMemberId));
}

#[test]
fn a_rebalance_does_not_stick_on_a_new_member_that_never_syncs() {
    let mut story = story();
    let [mut ann] = story.stable([Client::named("ann")]);
    story.join(&Client::named("gone"));
    ann.accept(&story.join(&ann));
    story.sync(&ann, &[]).get().unwrap();

    story.live(SESSION, &[&ann]);
    assert_eq!(ann.accept(&story.join(&ann)).members.len(), 1);
}

#[test]
fn a_rebalance_does_not_stick_on_a_leader_that_never_assigns() {
    let mut story = story();
    let [ann, bob] = story.gather(pair());
    let answer = story.sync(&bob, &[]);
    story.live(REBALANCE_TIMEOUT - SECOND, &[&ann]);
    assert_eq!((story.heartbeat(&ann), answer.poll()), (Ok(()), None));
    story.wait(SECOND);

    assert_eq!(answer.get(), Err(RebalanceInProgress));
    assert!(story.decided("sent no SyncGroup"));
    assert_eq!(story.state(), ("PreparingRebalance", 1));
    story.wait(SESSION + SECOND);
    assert_eq!(story.state(), ("Dead", 0));
}

#[test]
fn followers_that_live_but_never_ask_for_their_shares_lose_them() {
    let mut story = story();
    let all @ [ann, bob, cat] = &story.gather(["ann", "bob", "cat"].map(Client::named));
    story.sync(ann, all).get().unwrap();
    story.live(REBALANCE_TIMEOUT - SECOND, &[ann, bob, cat]);
    assert_eq!(story.state(), ("Stable", 3));
    story.wait(SECOND);
    assert_eq!(story.state(), ("PreparingRebalance", 1));
}

#[test]
fn a_new_member_waits_at_most_five_minutes() {
    let mut story = story();
    let mut ann = Client::named("ann");
    ann.join.profile.rebalance_timeout_ms = i32::MAX;
    let [ann] = story.stable([ann]);
    let answer = story.join(&Client::named("bob"));
    story.live(SECOND * 299, &[&ann]);
    assert_eq!(answer.poll(), None);
    story.live(SECOND, &[&ann]);
    assert_eq!(answer.get(), Err(UnknownMemberId));
}

#[test]
fn members_carry_on_under_a_new_coordinator_and_still_have_sessions() {
    let mut story = story();
    let [ann, bob] = story.stable(pair());
    story.fail_over();
    assert_eq!(story.heartbeat(&ann), Ok(()));
    assert_eq!(story.sync(&ann, &[]).get().unwrap(), "ann");

    story.live(SESSION, &[&ann]);
    assert_eq!(story.heartbeat(&bob), Err(UnknownMemberId));
}

#[test]
fn a_deposed_coordinator_sends_its_waiting_members_elsewhere() {
    let mut story = story();
    let answer = story.join(&Client::named("ann"));
    story.fail_over();
    assert_eq!(answer.get(), Err(NotCoordinator));
}

#[test]
fn a_full_group_takes_nobody_and_sheds_members_when_the_limit_is_lowered() {
    let mut story = Harness::new(GroupSettings { max_size: 2, ..settings() });
    let [ann, bob] = story.stable(pair());
    assert_eq!(story.join(&Client::named("cat")).get(), Err(GroupMaxSizeReached));
    assert_eq!(story.state(), ("Stable", 2));

    story.fail_over_to(GroupSettings { max_size: 1, ..settings() });
    assert_eq!(story.join(&ann).get(), Err(GroupMaxSizeReached));
    assert!(story.join(&bob).get().is_ok());
    assert!(story.decided("more members than group.max.size"));
}
