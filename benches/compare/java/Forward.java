import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.apache.iotdb.trigger.api.Trigger;
import org.apache.iotdb.trigger.api.TriggerAttributes;
import org.apache.tsfile.write.record.Tablet;

/** Writes each tablet of doubles in the fixed template, for one thread to post. It keeps nothing on disk. */
public final class Forward implements Trigger {
  private final ExecutorService poster = Executors.newSingleThreadExecutor();
  private URI endpoint;

  @Override
  public void onCreate(TriggerAttributes attributes) {
    endpoint = URI.create(attributes.getString("endpoint"));
  }

  @Override
  public void onDrop() {
    poster.shutdown();
  }

  @Override
  public boolean fire(Tablet tablet) {
    StringBuilder json = new StringBuilder(100_000);
    for (int row = 0; row < tablet.getRowSize(); row++) {
      for (int column = 0; column < tablet.getSchemas().size(); column++) {
        json.append(json.length() == 0 ? '[' : ',').append("{\"device\":\"").append(tablet.getDeviceId());
        json.append("\",\"measurement\":\"").append(tablet.getSchemas().get(column).getMeasurementName());
        json.append("\",\"timestamp\":").append(tablet.getTimestamp(row));
        json.append(",\"value\":").append(((double[]) tablet.getValues()[column])[row]).append('}');
      }
    }
    byte[] body = json.append(']').toString().getBytes(StandardCharsets.UTF_8);
    poster.execute(() -> post(body));
    return true;
  }

  private void post(byte[] body) {
    try {
      HttpURLConnection request = (HttpURLConnection) endpoint.toURL().openConnection();
      request.setDoOutput(true);
      request.setRequestProperty("Content-Type", "application/json");
      request.getOutputStream().write(body);
      request.getInputStream().close();
    } catch (IOException cause) {
      throw new UncheckedIOException(cause);
    }
  }
}
