-- The signal's name says its cause. A release that names none causes only a re-read.
ALTER TABLE workflow_outbox ADD signal text NOT NULL DEFAULT 'look';

ALTER TABLE conflicts
  -- When it entered each state after DETECTED.
  ADD entered_at jsonb NOT NULL DEFAULT '{}',
  -- It opened during a storm, and no step of it has failed.
  ADD joined_set boolean NOT NULL DEFAULT false,
  -- The ConflictSet workflow of its node and rule decides it, and it has no workflow of its own.
  ADD in_set boolean GENERATED ALWAYS AS (joined_set AND NOT 'AWAITING_MANUAL' = ANY(states)) STORED,
  -- It has changed since that workflow last looked at it.
  ADD due boolean NOT NULL DEFAULT false;
CREATE INDEX ON conflicts (node, rule, id) WHERE in_set AND (due OR closed_at IS NULL);
CREATE INDEX ON conflicts (node, rule) WHERE closed_at IS NULL AND state <> 'AWAITING_MANUAL';

ALTER TABLE deliveries ADD received_at timestamptz, ADD answered_at timestamptz;
