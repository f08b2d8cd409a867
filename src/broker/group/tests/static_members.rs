//! Members that keep their place across restarts.

use super::*;

fn pair() -> [Client; 2] {
    ["ann", "bob"].map(Client::instance)
}

#[test]
fn a_restart_keeps_the_assignment_and_fences_the_old_process() {
    let mut story = Harness::new(GroupSettings { max_size: 2, ..settings() });
    let [old, bob] = story.stable(pair());
    let mut ann = Client::instance("ann");
    let joined = ann.accept(&story.join(&ann));

    assert_eq!((joined.generation, joined.leader), (Generation(1), old.id()));
    assert_eq!(story.sync(&ann, &[]).get().unwrap(), "ann");
    assert_eq!(story.heartbeat(&bob), Ok(()));
    assert_eq!(story.heartbeat(&old), Err(FencedInstanceId));
    assert_eq!(story.join(&old).get(), Err(FencedInstanceId));
    assert_eq!(story.commit(&old, "orders", 1), Err(FencedInstanceId));
    assert_eq!(story.leave(&old), Err(FencedInstanceId));
}

#[test]
fn a_static_members_new_id_is_stored_before_it_is_told() {
    let mut story = story();
    story.stable(pair());
    story.stalled = true;
    let mut bob = Client::instance("bob");
    let answer = story.join(&bob);
    assert_eq!(answer.poll(), None);
    story.finish_write(Ok(()));
    bob.accept(&answer);

    story.fail_over();
    assert_eq!(story.heartbeat(&bob), Ok(()));
}

#[test]
fn a_new_id_that_cannot_be_stored_is_not_given_out() {
    let mut story = story();
    story.stable(pair());
    story.stalled = true;
    let answer = story.join(&Client::instance("bob"));
    story.finish_write(Err(RequestTimedOut));
    assert_eq!(answer.get(), Err(CoordinatorNotAvailable));

    story.unstall();
    let mut bob = Client::instance("bob");
    bob.accept(&story.join(&bob));
    assert_eq!(story.sync(&bob, &[]).get().unwrap(), "bob");
}

#[test]
fn a_restart_while_the_leader_assigns_does_not_leave_the_member_without_work() {
    let mut story = story();
    let all @ [ann, old] = &story.gather(pair());
    let waiting = story.sync(old, &[]);
    let mut bob = Client::instance("bob");
    let answer = story.join(&bob);

    assert_eq!(waiting.get(), Err(FencedInstanceId));
    assert_eq!(story.sync(ann, all).get(), Err(RebalanceInProgress));
    story.join(ann);
    assert_eq!(bob.accept(&answer).generation, Generation(2));
}

#[test]
fn a_restart_that_changes_the_groups_protocol_rebalances() {
    let mut story = story();
    let both = Client::instance("ann").offering(&["range", "sticky"], "orders");
    story.stable([both]);
    let mut ann = Client::instance("ann").offering(&["sticky"], "orders");
    let joined = ann.accept(&story.join(&ann));
    assert_eq!((joined.generation, joined.protocol.name.as_str()), (Generation(2), "sticky"));
}

#[test]
fn an_absent_static_member_stays_in_the_generation_but_does_not_lead() {
    let mut story = story();
    let [ann, bob] = story.stable(pair());
    let mut bob = bob.offering(&["range"], "refunds");
    let answer = story.join(&bob);
    story.live(REBALANCE_TIMEOUT, &[&ann]);

    let joined = bob.accept(&answer);
    assert_eq!((joined.leader, joined.members.len()), (bob.id(), 2));
}

#[test]
fn a_rebalance_that_no_static_member_joins_ends_with_their_sessions() {
    let mut story = story();
    let mut clients = pair();
    clients.iter_mut().for_each(|client| client.join.profile.rebalance_timeout_ms = 0);
    let answers = clients.each_ref().map(|client| story.join(client));
    story.wait(INITIAL_DELAY);
    clients[0].accept(&answers[0]);
    story.leave(&clients[0]).unwrap();

    story.wait(SESSION - SECOND);
    assert_eq!(story.state(), ("PreparingRebalance", 1));
    story.wait(SECOND);
    assert!(story.decided("is empty in generation 2"));
}

#[test]
fn an_operator_removes_a_static_member_by_its_instance_id() {
    let mut story = story();
    let [ann, _] = story.stable(pair());
    assert_eq!(story.leave(&Client::instance("cat")), Err(UnknownMemberId));
    assert_eq!(story.leave(&Client::instance("ann")), Ok(()));
    assert_eq!(story.join(&ann).get(), Err(UnknownMemberId));
    assert_eq!(story.state(), ("PreparingRebalance", 1));
}
