// Runs Alchemy's own engine on a bucket held in memory, with a provider that only records its calls.
// Each line of standard input is one command: {files, stack, stage, program, passphrase, adoptable}.
// A null program destroys the stage. `adoptable` lists the names that the provider finds in the cloud.
// Each reply is one line of standard output: RESULT_PREFIX, then {files, writes, events, error}.
import { createInterface } from "node:readline";
import * as Alchemy from "alchemy";
import { deploy } from "alchemy/Deploy";
import * as Provider from "alchemy/Provider";
import * as RemovalPolicy from "alchemy/RemovalPolicy";
import { State } from "alchemy/State";
import { makeBucketState } from "alchemy/State/BucketState";
import { passphraseEncryption } from "alchemy/State/PassphraseEncryption";
import { Cause, Effect, Exit, Layer, Redacted } from "effect";

const RESULT_PREFIX = "result: ";
const Queue = Alchemy.Resource("Test.Queue");

// Appends [key, body] to `writes` for each change to `files`. A null body is a deletion.
function createStateLayer(files, writes, passphrase) {
  const listKeys = (prefix) => Object.keys(files).filter((key) => key.startsWith(prefix));
  const writeFile = (key, body) => {
    writes.push([key, body]);
    return (files[key] = body);
  };
  const deleteFile = (key) => {
    if (key in files) writes.push([key, null]);
    delete files[key];
  };
  const bucket = {
    listKeys: (prefix) => Effect.sync(() => listKeys(prefix)),
    listChildren: (prefix) =>
      Effect.sync(() => [...new Set(listKeys(prefix).map((key) => key.slice(prefix.length).split("/")[0]))]),
    read: (key) => Effect.sync(() => (key in files ? { text: files[key], version: files[key] } : undefined)),
    write: (key, body, condition) =>
      Effect.sync(() => (condition && files[key] !== condition.ifVersion ? undefined : writeFile(key, body))),
    delete: (key) => Effect.sync(() => deleteFile(key)),
    deleteMany: (keys) => Effect.sync(() => keys.forEach(deleteFile)),
  };
  const service = makeBucketState({ id: "test", label: "test", objects: Effect.succeed(bucket) });
  const layer = Layer.effect(State, Effect.map(service, Effect.succeed));
  return passphrase ? Layer.provide(layer, passphraseEncryption({ passphrase: Redacted.make(passphrase) })) : layer;
}

// Like the real SQS queue, it computes its name again at each deploy. Like a security group rule, it is
// replaced when an input is unknown at planning. Like a bucket, it adopts by name.
function createProvider(events, adoptable) {
  const getName = (id, props) => (props.name ? Effect.succeed(props.name) : Alchemy.createPhysicalName({ id }));
  return Provider.succeed(Queue, {
    stables: ["name"],
    read: ({ olds, output }) =>
      Effect.succeed(output ?? (adoptable.includes(olds.name) ? { name: olds.name } : undefined)),
    diff: ({ id, news, output }) =>
      Effect.map(getName(id, news), (name) =>
        name === output?.name && Alchemy.isResolved(news) ? undefined : { action: "replace" },
      ),
    reconcile: ({ id, news, output }) =>
      Effect.flatMap(getName(id, news), (name) => {
        if (news.fail) return Effect.fail(new Error(`reconcile of ${id} failed`));
        events.push(`${output ? "update" : "create"} ${id}`);
        return Effect.succeed({ name, secret: news.secret });
      }),
    delete: ({ id }) => Effect.sync(() => void events.push(`delete ${id}`)),
    list: () => Effect.succeed([]),
  });
}

// `program` maps each FQN to its props, and to the options `needs`, `binds`, `policy` and `renamedFrom`.
function* declareResources(program) {
  const resources = {};
  for (const [fqn, { needs, binds, policy, renamedFrom, ...props }] of Object.entries(program)) {
    const [id, ...namespaces] = fqn.split("/").reverse();
    let queue = Queue(id, { ...props, secret: Redacted.make("hunter2"), needs: resources[needs]?.name });
    if (policy) queue = RemovalPolicy[policy]()(queue);
    if (renamedFrom) queue = Alchemy.renamedFrom(renamedFrom)(queue);
    resources[fqn] = yield* namespaces.reduce((inner, namespace) => Alchemy.push(namespace, inner), queue);
    if (binds) yield* resources[fqn].bind(`Read(${binds})`, { name: resources[binds].name });
  }
  return {};
}

async function runCommand({ files, stack: name, stage, program, passphrase, adoptable }) {
  const [events, writes] = [[], []];
  const options = { providers: createProvider(events, adoptable), state: createStateLayer(files, writes, passphrase) };
  const stack = Alchemy.Stack(name, options, Effect.gen(() => declareResources(program ?? {})));
  const exit = await Effect.runPromiseExit((program ? deploy : Alchemy.destroy)({ stack, stage }));
  return { files, writes, events: events.sort(), error: Exit.isFailure(exit) ? Cause.pretty(exit.cause) : null };
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(`\n${RESULT_PREFIX}${JSON.stringify(await runCommand(JSON.parse(line)))}`);
}
