import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** Uses Curator's InterProcessMutex as told: one command a line, its words separated by tabs, and one line in answer. */
public class CuratorPeer {
  static CuratorFramework client;
  static final Map<String, InterProcessMutex> held = new HashMap<>();

  public static void main(String[] args) throws Exception {
    client = CuratorFrameworkFactory.newClient(args[0], new ExponentialBackoffRetry(100, 10));
    client.start();
    client.blockUntilConnected();
    System.out.println("ready");
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
    for (String line; (line = input.readLine()) != null; ) System.out.println(run(line.split("\t")));
    client.close();
  }

  static Object run(String[] words) throws Exception {
    String path = words[1];
    switch (words[0]) {
      case "acquire":
        return held.computeIfAbsent(path, (p) -> new InterProcessMutex(client, p))
            .acquire(Long.parseLong(words[2]), TimeUnit.MILLISECONDS);
      case "release":
        held.remove(path).release();
        return true;
      case "count":
        return count(path, Path.of(words[2]), Integer.parseInt(words[3]));
      default:
        throw new IllegalArgumentException(words[0]);
    }
  }

  /** Adds one to the number in a file, again and again, in a way that loses counts without the lock. */
  static int count(String path, Path file, int times) throws Exception {
    InterProcessMutex mutex = new InterProcessMutex(client, path);
    for (int i = 0; i < times; i++) {
      mutex.acquire();
      int value = Integer.parseInt(Files.readString(file));
      Thread.sleep(1);
      Files.writeString(file, Integer.toString(value + 1));
      mutex.release();
    }
    return times;
  }
}
