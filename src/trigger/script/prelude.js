// Runs ahead of each trigger's script, after globals.js. It sets up the other globals that
// config/afterwrite.d.ts describes, and returns what the host calls.

/**
 * The functions that host.rs provides.
 * @typedef {object} Host
 * @property {(name: string, device?: string, measurement?: string) => string | undefined} attribute
 * @property {(name: string, delay?: string) => void} changeTimer
 * @property {(settings: string) => number} defineWindow
 * @property {(window: number, point: unknown, pointClass: Function, callback: Function) => void} addToWindow
 */

/**
 * A value of `state` as it is stored: itself if JSON can hold it, and otherwise `[kind, content]`.
 * @typedef {null | boolean | number | string | [string, any]} Saved
 */

(function (/** @type {Host} */ host) {
  // Each property of a point adds to the cost of every call, so what is rare is kept beside the points.
  /** @type {WeakMap<object, string>} */
  const changedTypes = new WeakMap();
  /** @type {WeakSet<object>} */
  const droppedPoints = new WeakSet();
  // The engine makes a built-in method at its first use, and loses it for good if memory runs out just then.
  void [changedTypes.has, changedTypes.get, changedTypes.set, droppedPoints.has, droppedPoints.add];

  /**
   * The prototypes of points, one for each type. `type` is not an own property, so that `{ ...point, value }` takes
   * its type from the new value.
   * @type {Set<object>}
   */
  const pointPrototypes = new Set();

  /** @param {string} type */
  function definePointClass(type) {
    class Point {
      /**
       * @param {string} device
       * @param {string} measurement
       * @param {number | bigint} timestamp
       * @param {any} value
       */
      constructor(device, measurement, timestamp, value) {
        this.device = device;
        this.measurement = measurement;
        this.timestamp = timestamp;
        this.value = value;
      }

      get type() { return changedTypes.has(this) ? /** @type {string} */ (changedTypes.get(this)) : type; }
      set type(changed) { changedTypes.set(this, changed); }
      get series() { return `${this.device}.${this.measurement}`; }
      get dropped() { return droppedPoints.has(this); }
      drop() { droppedPoints.add(this); }
    }
    pointPrototypes.add(Point.prototype);
    return Point;
  }

  /** @type {Map<string, ReturnType<typeof definePointClass>>} */
  const pointClasses = new Map();

  /**
   * Returns the class of the points of one type.
   * @param {string} type
   */
  function pointClass(type) {
    const known = pointClasses.get(type) ?? definePointClass(type);
    pointClasses.set(type, known);
    return known;
  }

  /** @type {(device: string, measurement: string, timestamp: number | bigint, value: any, type: string) => object} */
  function restorePoint(device, measurement, timestamp, value, type) {
    // A script can set any type, and only the real ones get a class.
    const isReal = /^(BOOLEAN|INT32|INT64|FLOAT|DOUBLE|TEXT|STRING|TIMESTAMP|DATE|BLOB|WHOLE|JSON)$/.test(type);
    const point = new (pointClass(isReal ? type : "DOUBLE"))(device, measurement, timestamp, value);
    return isReal ? point : Object.assign(point, { type });
  }

  /**
   * Makes the argument of `fireRow` from one row's changes.
   * @param {{ device: string, measurement: string, timestamp: unknown, value: unknown, op: string, key?: object }[]} changes
   */
  function makeRow(changes) {
    /** @param {string} name */
    const unquoted = (name) => name.startsWith("`") ? name.slice(1, -1).replaceAll("``", "`") : name;
    const plain = changes.filter((change) => change.op === "insert" && change.value !== null && !("element" in change));
    const values = Object.fromEntries(plain.map((change) => [unquoted(change.measurement), change.value]));
    const [{ device, timestamp, key = {} }] = changes;
    return { device, timestamp, key, values, changes };
  }

  /**
   * Returns the getters for the trigger's attributes: as they apply to a point's series, or else their defaults.
   * @param {{ device: string, measurement: string }} [point]
   */
  function attributesOf(point) {
    /** @param {string} name */
    const textOf = (name) => point ? host.attribute(name, point.device, point.measurement) : host.attribute(name);
    /** @type {<T>(kind: string, form: RegExp, read: (text: string) => T) => (name: string, otherwise?: T) => T} */
    const getter = (kind, form, read) => (name, otherwise) => {
      const text = textOf(name);
      if (text === undefined && otherwise !== undefined) return otherwise;
      if (text === undefined) throw new Error(`the attribute ${name} is not set in \`with\``);
      if (!form.test(text)) throw new TypeError(`the attribute ${name} is not ${kind}`);
      return read(text);
    };
    return {
      has: (/** @type {string} */ name) => textOf(name) !== undefined,
      getString: getter("text", /^/, String),
      getBoolean: getter("true or false", /^\s*(true|false)\s*$/i, (text) => /true/i.test(text)),
      getInt: getter("a whole number of up to 15 digits", /^\s*[+-]?\d{1,15}\s*$/, Number),
      getLong: getter("a whole number", /^\s*[+-]?\d+\s*$/, BigInt),
      getDouble: getter("a number", /^\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*$/i, Number),
      of: attributesOf,
    };
  }

  /**
   * Each window's callback, by the window's index.
   * @type {((points: unknown[]) => void)[]}
   */
  const callbacks = [];

  /**
   * @param {object} settings
   * @param {(points: unknown[]) => void} callback
   */
  function createWindow(settings, callback) {
    if (typeof callback !== "function") throw new TypeError("createWindow takes settings and a function");
    const window = host.defineWindow(JSON.stringify(settings, (_, one) => typeof one === "number" ? String(one) : one));
    callbacks[window] = callback;
    return {
      add(/** @type {unknown} */ point) {
        host.addToWindow(window, point, pointClass, callback);
      },
    };
  }

  /** @param {unknown} name */
  function timerName(name) {
    if (typeof name !== "string") throw new TypeError("a timer's name is a string, which onTimer(name) gets");
    return name;
  }

  /** @type {(name: unknown, delay: unknown) => void} */
  const setTimer = (name, delay) => host.changeTimer(timerName(name), String(delay));
  /** @type {(name: unknown) => void} */
  const clearTimer = (name) => host.changeTimer(timerName(name));

  /**
   * The contents of `state`.
   * @type {Map<string, unknown>}
   */
  const values = new Map();
  /**
   * The keys of `state` that may have changed since they were last saved.
   * @type {Set<string>}
   */
  const touched = new Set();
  const SAVED_KINDS = [null, ...[Object, Array, Map, Set, Date].map((kind) => kind.prototype)];
  /** @param {object} value */
  const isPoint = (value) => pointPrototypes.has(Object.getPrototypeOf(value));

  /** @param {unknown} value */
  function requireSavable(value) {
    const isOther = typeof value === "object" && value !== null
      && !SAVED_KINDS.includes(Object.getPrototypeOf(value)) && !isPoint(value);
    if (isOther || typeof value === "function" || typeof value === "symbol") {
      throw new TypeError("state holds only plain values, points, arrays, objects, Maps, Sets and Dates");
    }
  }

  // The global `state`, which notes the keys that change. Reading an object counts as a change, since the script
  // may then change its contents.
  /** @type {object} */
  const state = new Proxy({}, {
    get(_, key) {
      const value = values.get(/** @type {string} */ (key));
      if (typeof value === "object") touched.add(String(key));
      return value;
    },
    set(_, key, value) {
      requireSavable(value);
      values.set(String(key), value);
      touched.add(String(key));
      return true;
    },
    deleteProperty(_, key) {
      if (values.delete(String(key))) touched.add(String(key));
      return true;
    },
    defineProperty: () => false,
    has: (_, key) => values.has(String(key)),
    // The keys are sorted, because a restart does not keep the order in which they came.
    ownKeys: () => [...values.keys()].sort(),
    getOwnPropertyDescriptor: (_, key) => values.has(String(key))
      ? { value: Reflect.get(state, key), writable: true, enumerable: true, configurable: true }
      : undefined,
  });

  /**
   * Converts a value of `state` to its stored form.
   * @type {(value: any) => Saved}
   */
  function encode(value) {
    requireSavable(value);
    if (Object.is(value, -0)) return ["number", "-0"];
    if (value === null || Number.isFinite(value) || ["string", "boolean"].includes(typeof value)) return value;
    if (typeof value !== "object") return [typeof value, String(value)];
    if (value instanceof Date) return ["date", encode(value.getTime())];
    if (isPoint(value)) return ["point", encode([value.device, value.measurement, value.timestamp, value.value, value.type])];
    if (value instanceof Map) return ["map", encode([...value])];
    if (value instanceof Set) return ["set", encode([...value])];
    return Array.isArray(value) ? ["array", Array.from(value, encode)] : ["object", encode(Object.entries(value))];
  }

  /**
   * For each kind of stored value, the function that rebuilds it from its content.
   * @type {Record<string, (content: any) => unknown>}
   */
  const DECODERS = {
    number: Number,
    bigint: BigInt,
    undefined: () => undefined,
    array: (items) => items.map(decode),
    date: (time) => new Date(decode(time)),
    point: (fields) => Reflect.apply(restorePoint, undefined, decode(fields)),
    map: (entries) => new Map(decode(entries)),
    set: (items) => new Set(decode(items)),
    object: (entries) => Object.fromEntries(decode(entries)),
  };

  /** @type {(saved: Saved) => any} */
  function decode(saved) {
    return Array.isArray(saved) ? DECODERS[saved[0]](saved[1]) : saved;
  }

  Object.assign(globalThis, { createWindow, state, setTimer, clearTimer });

  return {
    pointClass,
    makeRow,
    attributes: attributesOf(),
    callbacks,
    takeTouched() {
      const keys = [...touched].sort();
      touched.clear();
      return keys;
    },
    touchAll() {
      for (const key of values.keys()) touched.add(key);
    },
    clear() {
      values.clear();
      touched.clear();
    },
    save: (/** @type {string} */ key) => values.has(key) ? JSON.stringify(encode(values.get(key))) : undefined,
    restore(/** @type {string} */ key, /** @type {string} */ saved) {
      values.set(key, decode(JSON.parse(saved)));
    },
  };
});
