-- A signal's name says its cause. An older release writes no name, and the default only makes the workflow re-read.
ALTER TABLE workflow_outbox ADD signal text NOT NULL DEFAULT 'look';

ALTER TABLE conflicts
  -- When the conflict entered each state after DETECTED.
  ADD entered_at jsonb NOT NULL DEFAULT '{}',
  -- Whether the conflict opened during a storm of conflicts, and none of its steps has failed.
  ADD joined_set boolean NOT NULL DEFAULT false,
  -- Whether the ConflictSet workflow of its node and rule decides the conflict, which then has no workflow of its own.
  ADD in_set boolean GENERATED ALWAYS AS (joined_set AND NOT 'AWAITING_MANUAL' = ANY(states)) STORED,
  -- Whether the conflict has changed since that workflow last read it.
  ADD due boolean NOT NULL DEFAULT false;
CREATE INDEX ON conflicts (node, rule, id) WHERE in_set AND (due OR closed_at IS NULL);
CREATE INDEX ON conflicts (node, rule) WHERE closed_at IS NULL AND state <> 'AWAITING_MANUAL';

ALTER TABLE deliveries ADD received_at timestamptz, ADD answered_at timestamptz;
