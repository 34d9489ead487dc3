// The parts of the API's answers that the page reads. /api/v1/openapi.json describes them.

export interface DataWarning {
  message: string;
  advice: string;
  count: number;
  example: string | null;
  age_seconds: number;
}

export interface Backfill {
  done: number;
  points: number;
  failed: number;
  last_error: string | null;
}

export interface Part {
  name: string;
  summary: string;
  state: string;
  points: number;
  lag_seconds: number | null;
  unanswered_seconds: number;
  skipped: Record<string, number>;
  backfill: Backfill | null;
  error: { time: string; cause: string; has_passed: boolean } | null;
  warnings: DataWarning[];
  can_switch: boolean;
}

export interface Finding {
  key: string;
  level: string;
  text: string;
  time: string | null;
  is_loss: boolean;
}

export interface Alert {
  trigger: string;
  since: string;
  labels: Record<string, string>;
  annotations: Record<string, string>;
}

export interface Gap {
  source: string;
  id: number;
  state: string;
  reason: string;
  found: string;
  from: string | null;
  to: string | null;
  device_count: number;
  devices: string[];
  points: number;
  problem: string | null;
}

export type Kind = "sources" | "triggers" | "sinks";

export interface Status extends Record<Kind, Part[]> {
  version: string;
  uptime_seconds: number;
  user: string | null;
  verdict: { level: string; text: string };
  findings: Finding[];
  backlog_bytes: number;
  journal_max_bytes: number;
  dead_letters: number;
  hidden_triggers: number;
  alerts: Alert[];
  alerts_firing: number;
  gaps: Gap[];
  readable_paths: string[];
  has_dead_letters_privilege: boolean;
}

export interface Samples {
  rates: number[];
  lags: number[];
}

export interface History extends Record<Kind, Record<string, Samples>> {
  uptime_seconds: number[];
  backlog_bytes: number[];
}

export interface Letter {
  id: number;
  time: string;
  reason: string;
  source: string | null;
  trigger: string | null;
  sink: string | null;
}
