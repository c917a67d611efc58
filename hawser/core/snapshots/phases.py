"""Which phase of a snapshot follows which."""

from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord


def next_phase(snapshot: SnapshotRecord, trims: bool) -> Phase | None:
    """Returns the phase that follows the present one, or None if that is the last.

    `trims` says whether the rule deletes the target's rows that have left its dataset window. After COMPARING and
    REPAIRING, the snapshot's differences must have been counted first.
    """
    match snapshot.phase:
        case None:
            return _first_phase(snapshot, trims)
        case Phase.RESUMING | Phase.TRIMMING:
            return Phase.COMPARING
        case Phase.COMPARING | Phase.REPAIRING:
            return _after_counting(snapshot)
        case Phase.FILLED:
            # A healing deletes its rows last, once those of its children's rules are gone.
            return Phase.REPAIRING if snapshot.healing else Phase.LINKING
        case Phase.LINKING if snapshot.only_orphans:
            # Each round finds one page of orphans. An orphan that the source has too is left as it is.
            return Phase.LINKING if snapshot.rows_written != snapshot.written_before else None
        case Phase.LINKING if snapshot.orphans:
            return Phase.RELINKING
    return None


def _first_phase(snapshot: SnapshotRecord, trims: bool) -> Phase:
    if snapshot.purpose == Purpose.CATCH_UP:
        return Phase.RESUMING
    if snapshot.only_orphans:
        return Phase.LINKING
    return Phase.TRIMMING if snapshot.purpose == Purpose.SLIDE and trims else Phase.COMPARING


def _after_counting(snapshot: SnapshotRecord) -> Phase | None:
    """Repairs go in rounds for as long as a round helps, since one row can stand in the way of another."""
    has_helped = snapshot.phase == Phase.COMPARING or snapshot.unmended < snapshot.unmended_before
    if snapshot.purpose != Purpose.VERIFY and snapshot.unmended and has_helped:
        return Phase.REPAIRING
    brings_rows = snapshot.purpose == Purpose.LOAD and (snapshot.new_rows or snapshot.two_way)
    return Phase.FILLED if brings_rows or snapshot.has_postponed_deletes else None
