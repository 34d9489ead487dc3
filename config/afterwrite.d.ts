// What a trigger's script can use. docs/reference/scripts.md explains it.
// An editor picks it up from this line at the top of the script:
//   /// <reference path="afterwrite.d.ts" />

/** WHOLE is a whole number that came in JSON without a type. JSON is a collection, tuple or user type. */
type DataType =
  | "BOOLEAN" | "INT32" | "INT64" | "FLOAT" | "DOUBLE" | "TEXT" | "STRING" | "BLOB" | "DATE" | "TIMESTAMP" | "WHOLE"
  | "JSON";

/** An integer beyond 2^53 is a bigint. A DATE is like "2026-01-31", and a BLOB like "0xcafe". */
type Value = number | bigint | string | boolean | (Value | null)[] | { [key: string]: Value | null };

/** What `emit` takes. */
interface NewPoint<V extends Value = Value> {
  device: string;
  measurement: string;
  /** In the source's unit. It is a bigint if that is nanoseconds. */
  timestamp: number | bigint;
  value: V;
  /** Without it a number is a DOUBLE, and a string is TEXT. */
  type?: DataType;
}

/** What a script is given. A copy, `{ ...point, value }`, takes its type from the new value. */
interface Point<V extends Value = Value> extends NewPoint<V> {
  type: DataType;
  readonly series: string;
  readonly dropped: boolean;
  /** In a BEFORE trigger, keeps the point from being stored. */
  drop(): void;
}

/** One object of the `changes` format, which docs/reference/messages.md explains. */
interface Change {
  device: string;
  measurement: string;
  timestamp: number | bigint;
  value: Value | null;
  op: "insert" | "delete";
  type: DataType | null;
  precision: "ms" | "us" | "ns";
  key?: Record<string, Value>;
  cql_type?: string;
  write_time?: number | bigint;
  ttl?: number;
  expires?: number;
  marks_row?: true;
  element?: Value;
  elements?: string[];
  range?: { from: number | bigint; to: number | bigint };
  rows?: Record<"start" | "end", { key: Record<string, Value>; inclusive: boolean }>;
  not_null?: number[];
}

/** What one write did to one row, as far as the trigger's path matches it. */
interface Row {
  device: string;
  timestamp: number | bigint;
  /** Cassandra's primary key by column, or the part of it that a wider delete or a static column has. */
  key: Record<string, Value>;
  /** The plain values that were written, by column. */
  values: Record<string, Value>;
  changes: Change[];
}

/** The trigger's `with`. A getter throws if the text does not fit, or if it is missing and has no default. */
interface Attributes {
  has(name: string): boolean;
  getString(name: string, otherwise?: string): string;
  getBoolean(name: string, otherwise?: boolean): boolean;
  getInt(name: string, otherwise?: number): number;
  getLong(name: string, otherwise?: bigint): bigint;
  getDouble(name: string, otherwise?: number): number;
  /** With the `overrides` that match this series. */
  of(point: { device: string; measurement: string }): Attributes;
}

/** The functions that a script may declare. It needs one of `fire`, `fireBatch` and `fireRow`. */
interface Hooks<V extends Value = Value> {
  /** Whenever the script is loaded, also by `check`. It cannot emit. */
  onCreate(attributes: Attributes): void;
  /** Once `state` is restored, before the first point. */
  onStart(): void;
  /** At a clean stop. */
  onStop(): void;
  /** Once, after the trigger was removed. */
  onDrop(): void;
  /** When the timer of this name goes off. */
  onTimer(name: string): void;
  fire(point: Point<V>): void;
  /** Up to 1,000 points of one device. */
  fireBatch(points: Point<V>[]): void;
  /** The only one that sees deletes. */
  fireRow(row: Row): void;
}

/** Both may hold placeholders such as `{{.series}}`. */
interface AlertText {
  /** The alert's identity, together with the point's series. */
  labels?: Record<string, string | number>;
  annotations?: Record<string, string | number>;
}

/** Durations are written like "10s". */
type WindowSettings =
  | { size: number; step?: number; idle?: string }
  | { time: string; step?: string; align?: boolean; idle?: string };

/** Sends a point to the named sink, or else to all of the trigger's sinks that take points. */
declare function emit(point: NewPoint | Change, sink?: string): void;

/** Has a sink of type cassandra run an INSERT, UPDATE or DELETE, with one value for each `?`. */
declare function execute(statement: string, values?: (Value | null | undefined)[], sink?: string): void;

/** Fires an alert about the point's series, unless it is firing. */
declare function raise(point: NewPoint, alert?: AlertText, sink?: string): void;

/** Resolves the alert that was raised with the same series, labels and sink, if it is firing. */
declare function resolve(point: NewPoint, alert?: AlertText, sink?: string): void;

/**
 * Has the script's `onTimer(name)` called after a delay: milliseconds, or a duration such as "5m". It replaces a timer of the
 * same name, and survives restarts.
 */
declare function setTimer(name: string, delay: number | string): void;

/** Removes the timer of this name, if there is one. */
declare function clearTimer(name: string): void;

/** Call it at the top level or in `onCreate`. Each series has its own windows, and they survive restarts. */
declare function createWindow<V extends Value = number>(
  settings: WindowSettings,
  onClose: (points: Point<V>[]) => void,
): { add(point: NewPoint<V>): void };

/**
 * Survives restarts, as no variable does. It holds plain values, points, arrays, objects, Maps, Sets and Dates.
 * Reach a value through `state` in each call, since that is how a change is noticed.
 */
declare const state: Record<string, any>;

/** Writes to afterwrite's log, as `console` does. */
declare const log: Record<"debug" | "info" | "warn" | "error", (...parts: unknown[]) => void>;

/**
 * A stream's `DECODER` defines `decode`, which returns a message's rows. Of the globals above it has only `log`.
 * `key` is that of a Kafka record, and `Date.now()` is the message's arrival.
 */
type Decode = (bytes: Uint8Array, meta: { topic: string; key?: string }) => object | object[];

/** Only a stream's `DECODER` has this. It takes the encodings of the web, and whole texts. */
declare class TextDecoder {
  constructor(encoding?: string, options?: { fatal?: boolean });
  readonly encoding: string;
  decode(bytes?: ArrayBuffer | ArrayBufferView): string;
}
