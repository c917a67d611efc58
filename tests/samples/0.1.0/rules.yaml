format: 1
rules:
- name: readings
  table:
    ship: boat.reading
    shore: fleet.reading
  direction: up
  priority: low
  columns:
  - id
  - shore: vessel
    value: $node.id
  - ship: 状态
    shore: state
    transform:
      trim: true
      case: upper
      map:
        A: open
  - ship: at
    shore: taken_at
    transform:
      timezone:
        from: Asia/Shanghai
        to: UTC
      date_format:
        from: '%d.%m.%Y'
        to: '%Y-%m-%d'
  nodes:
  - ship-1
  filter:
    any:
    - id:
        ge: '10'
    - 状态:
      - A
      - B
  on_leave: keep
  on_drift: overwrite
  initial_load: none
  verify_every: 7d
  business_time: at
  transfer_window:
  - 22:00-06:00
  bypass_window: true
  quota:
    warn: 1048576
    hard: 2097152
    action: pause_low
  coalesce: true
  dataset_window:
    column: at
    days: 30
    timezone: Asia/Shanghai
    boundary: exclusive
    future_skew: 2d
    on_slide: delete
  expiry:
    column: at
    after: 90d
    target: apply_deletes
    owner: Engineering
    timezone: Asia/Shanghai
  max_field_size: 2097152
- name: orders
  table: fleet.work_order
  direction: both
  priority: high
  columns:
  - id
  - passport
  - updated_at
  conflict:
    strategy: last_write_wins
    column: updated_at
    escalate_after: 2h
  allow_cascade: true
  sensitive:
  - passport
  audit: each_change
  keys_kept_apart: by UUID
